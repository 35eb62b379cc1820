"""Record a call of the model that the user's loop makes, with no extra run.

The gradients are then those of the user's own loss, and a distributed job makes no collective that it would not make.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import ValueInfoProto, helper

from onnxdiff.core.capture import Arguments, Call, Capture
from onnxdiff.core.converter import Converter, Model, Operation, Tensor, Traits
from onnxdiff.core.fragment import OPSET
from onnxdiff.core.nested import leaves, select
from onnxdiff.core.place import Place
from onnxdiff.errors import NotEvaluable
from onnxdiff.recording.export import exported_calls
from onnxdiff.recording.hidden_inputs import assume
from onnxdiff.recording.recorder import Recorder
from onnxdiff.recording.replay import Replayer
from onnxdiff.recording.results import closed_objects, literals_in, opened, with_tensors
from onnxdiff.recording.runs import written_state
from onnxdiff.recording.snapshot import Snapshot, attribute_tensors
from onnxdiff.recording.store import TensorWriter
from onnxdiff.recording.tape import Tape
from onnxdiff.recording.value_gradients import GradientWatcher, fitting
from onnxdiff.reference.normalise import normalise

RETURNED = "returned"
"""The role of the operand of a call that only marks where a custom function hands a value on."""


class _LocalTape(Tape):
    """A distributed tensor holds the value of its local part."""

    gathered: frozenset[str] = frozenset()
    """The fully sharded parameters. Their memory is freed as soon as their layer has run."""

    def holds(self, tensor: Tensor, value: str) -> bool:
        return value in self.gathered or super().holds(tensor, value)

    def value_of(self, tensor: Tensor) -> str | None:
        return super().value_of(self._local(tensor))

    def value_of_alias(self, tensor: Tensor) -> str | None:
        """A custom function may return a new tensor for an old one's memory, with another gradient flag."""
        own, traits = self._local(tensor), replace(self._converter.traits(tensor), requires_grad=False)
        for other, _ in reversed(self._sharing(own, traits)):
            same = replace(self._converter.traits(other), requires_grad=False) == traits
            if same and (value := self.value_of(other)) and self.holds(own, value):
                return self._bind(own, traits, value)
        return None

    def note_write(self, tensor: Tensor, value: str, place: Place) -> None:
        super().note_write(self._local(tensor), value, place)

    def _bind(self, tensor: Tensor, traits: Traits, value: str) -> str:
        return super()._bind(self._local(tensor), traits, value)

    def _local(self, tensor: Tensor) -> Tensor:
        return self._converter.local(tensor) if self._converter.is_tensor(tensor) else tensor


class _Failsafe(Recorder):
    """A failure of its own ends the recording, and the model runs on: other ranks may be waiting for it."""

    failure: Exception | None = None
    watcher: GradientWatcher
    in_loop = True
    _tape: _LocalTape

    def gathered(self, shard: Tensor, whole: Tensor) -> None:
        def declare(_: object) -> None:
            for name in (
                name for name, x in self._parameters.items() if x is shard and name not in self._tape.gathered
            ):
                self._converter.shard_of(shard)  # It refuses what cannot be put together again.
                if self._converter.traits(whole).dtype != self._tape.values[name].dtype:
                    raise NotEvaluable("fully sharded weights that are gathered in another dtype are not judged")
                self._tape.gathered |= {self._tape.add_value(whole, "parameter", name)}
                self.watcher.watch([name], [whole])

        with self.paused():
            self._guarded(declare, lambda: None)

    def exchange(self, name: str, operands: Sequence[Tensor], arguments: Arguments, proceed: Callable[[], Any]) -> None:
        self.call(Operation(name, ("tensor",) * len(operands), arguments, _not_replayed, None), operands, proceed)

    def returned(self, name: str, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self.call(Operation(name, (RETURNED,), {}, lambda operands, _: operands[0], None), [tensor], [tensor].copy)

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        start, record = len(self._tape.calls), super().call

        def watched(proceed: Callable[[], Any]) -> Any:
            result = record(operation, operands, proceed)
            if not self._converter.gradients_on():
                return result
            made = {name for call in self._tape.calls[start:][-1:] for name in call.outputs}
            with self.paused():
                tensors = [*select(result, self._converter.is_tensor), *operands]
                new = {name: x for x in tensors if (name := self._tape.value_of(x)) and name in made}
                self.watcher.watch(list(new), list(new.values()))
            return result

        return self._guarded(watched, proceed)

    def read(self, tensor: Tensor, into: Any, proceed: Callable[[], Any]) -> Any:
        record = super().read
        return self._guarded(lambda once: record(tensor, into, once), proceed)

    def _invoke(self, layer: Model, run: Callable[..., Any], args: Any, kwargs: Any, proceed: Any) -> Any:
        record = super()._invoke
        return self._guarded(lambda once: record(layer, run, args, kwargs, once), proceed)

    def _guarded(self, record: Callable[[Callable[[], Any]], Any], proceed: Callable[[], Any]) -> Any:
        started, results = [], []

        def once() -> Any:
            started.append(True)
            results.append(proceed())
            return results[0]

        if self.failure is None:
            try:
                return record(once)
            except Exception as error:
                if started and not results:
                    raise
                self.failure = error
        if results:
            return results[0]
        with self.paused():
            return proceed()


class LoopCall:
    """The caller holds `converter.prepare()` for `run` and `capture`. `folder` must outlive the capture."""

    def __init__(
        self, converter: Converter, model: Model, args: Sequence[Any], kwargs: Mapping[str, Any], folder: Path
    ) -> None:
        self._converter, self._model, self._arguments = converter, model, (args, kwargs)
        store = TensorWriter(folder / "values.tensors")
        self._before = Snapshot(converter, model, store)
        self._tape = _LocalTape(converter, store, self._before.in_place)
        for name, tensor in self._before.parameters.items():
            self._tape.declare(tensor, "parameter", name)
        for name, tensor in self._before.constants.items():
            self._tape.declare(tensor, "constant", name)
        given = {path: x for tree in (args, kwargs) for path, x in leaves(tree) if converter.is_tensor(x)}
        self._inputs = {
            path: self._tape.value_of(tensor) or self._tape.add_value(tensor, "input", f"input:{path}")
            for path, tensor in given.items()
        }
        placed = [*self._before.parameters.values(), *given.values()]
        self._device = converter.traits(placed[0]).device if placed else "cpu"
        self._recorder = _Failsafe(converter, model, self._tape, self._before)
        self.watcher = self._recorder.watcher = GradientWatcher(converter, folder / "gradients.tensors")
        self.watcher.watch(list(self._before.parameters), list(self._before.parameters.values()))
        self._given = given

    def run(self, proceed: Callable[[], Any]) -> Any:
        """The model's own result. Only the model's own exceptions pass."""
        results, converter, recorder = [], self._converter, self._recorder

        def entry(*_: Any, **__: Any) -> Any:
            results.append(proceed())
            return with_tensors(opened(results[0], converter.is_tensor), converter, self._device)

        try:
            result = recorder.run(self._model, entry, *self._arguments)
            # Only now, so that a hook that the model puts on its input, to reduce that gradient, runs before ours.
            self.watcher.watch(list(self._inputs.values()), list(self._given.values()))
            attributes = attribute_tensors(converter, self._model, self._before.parameters)
            state = written_state(converter, self._model, self._before, self._tape, recorder, attributes)
            self._capture = Capture(
                calls=(),
                values=self._tape.values,
                tensors=self._tape.arrays,
                inputs=self._inputs,
                outputs={path: value for path, leaf in leaves(result) if (value := self._tape.value_of(leaf))},
                environment={"framework": converter.name, **converter.environment(), "device": self._device},
                readouts=tuple(recorder.readouts),
                remarks=(*recorder.remarks, *closed_objects(result, converter.is_tensor)),
                state=state,
                literals=literals_in(result) | self._before.changed_attributes(),
                unsaved=tuple(sorted(converter.unsaved(self._model) or ())),
            )
        except Exception as error:
            if not results:
                raise
            recorder.failure = recorder.failure or error
        self._arguments, self._given = ((), {}), {}
        return results[0]

    @property
    def gathered(self) -> frozenset[str]:
        """The names of the fully sharded parameters that the call has read."""
        return self._tape.gathered

    def release_weights(self) -> None:
        """The gradients that reach them from now on belong to a later call."""
        self.watcher.close(self._before.parameters)

    def capture(self) -> tuple[Capture, Replayer]:
        """With its calls exported, and the gradients that have arrived. Raises what the recording ran into."""
        if failure := self._recorder.failure or self.watcher.failure:
            raise failure
        for guess in self._recorder.guesses:
            assume(guess, self._tape)
        calls = exported_calls(self._converter, self._tape, self._capture.environment)
        calls = tuple(self._as_identity(call) if call.roles == (RETURNED,) else call for call in calls)
        gradients = fitting(self._capture, self.watcher.gradients) or None
        return replace(self._capture, calls=calls, gradients=gradients), Replayer(tuple(self._tape.steps))

    def _as_identity(self, call: Call) -> Call:
        value = self._tape.values[call.inputs[0]]
        types = [(value.shape, value.dtype)]
        graph = helper.make_graph([], "identity", [ValueInfoProto(name="x")], [ValueInfoProto(name="x")])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
        return replace(call, fragment=normalise(model, types, types), opaque_reason=None)


def _not_replayed(*_: Any) -> Any:
    raise NotEvaluable("a collective needs the other ranks")
