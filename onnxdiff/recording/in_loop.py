"""Record a call of the model that the user's loop makes, with no extra run.

The gradients are then those of the user's own loss, and a distributed job makes no collective that it would not make.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxdiff.core.capture import Capture
from onnxdiff.core.converter import Converter, Model, Operation, Tensor
from onnxdiff.core.nested import leaves, select
from onnxdiff.core.operations import is_collective
from onnxdiff.recording.export import exported_calls
from onnxdiff.recording.recorder import Recorder
from onnxdiff.recording.replay import Replayer
from onnxdiff.recording.results import closed_objects, literals_in, opened, with_tensors
from onnxdiff.recording.runs import written_state
from onnxdiff.recording.snapshot import Snapshot
from onnxdiff.recording.store import TensorWriter
from onnxdiff.recording.tape import Tape
from onnxdiff.recording.value_gradients import GradientWatcher, fitting


class _Failsafe(Recorder):
    """A failure of its own ends the recording, and the model runs on: other ranks may be waiting for it."""

    failure: Exception | None = None
    watcher: GradientWatcher

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        if is_collective(operation.name):
            operation = replace(operation, key=None)  # Exporting it would run it.
        start, record = len(self._tape.calls), super().call

        def watched(proceed: Callable[[], Any]) -> Any:
            result = record(operation, operands, proceed)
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
        self._tape = Tape(converter, store, self._before.in_place)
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
        self.watcher.watch(list(self._inputs.values()), list(given.values()))

    def run(self, proceed: Callable[[], Any]) -> Any:
        """The model's own result. Only the model's own exceptions pass."""
        results, converter, recorder = [], self._converter, self._recorder

        def entry(*_: Any, **__: Any) -> Any:
            results.append(proceed())
            return with_tensors(opened(results[0], converter.is_tensor), converter, self._device)

        try:
            result = recorder.run(self._model, entry, *self._arguments)
            state = written_state(converter, self._model, self._before, self._tape, recorder)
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
        self._arguments = (), {}
        return results[0]

    def capture(self) -> tuple[Capture, Replayer]:
        """With its calls exported, and the gradients that have arrived. Raises what the recording ran into."""
        if failure := self._recorder.failure or self.watcher.failure:
            raise failure
        calls = exported_calls(self._converter, self._tape, self._capture.environment)
        gradients = fitting(self._capture, self.watcher.gradients) or None
        return replace(self._capture, calls=calls, gradients=gradients), Replayer(tuple(self._tape.steps))
