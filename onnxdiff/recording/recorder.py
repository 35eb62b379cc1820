"""The listener that turns what a converter tells into calls and values."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxdiff.core.capture import Call, Readout, Remark
from onnxdiff.core.converter import Converter, Model, Operation, ReadInto, Tensor, Traits
from onnxdiff.core.nested import map_leaves, select
from onnxdiff.core.place import Place
from onnxdiff.errors import chain_of
from onnxdiff.recording.aliases import AliasWrite
from onnxdiff.recording.derivative import with_its_path
from onnxdiff.recording.hidden_inputs import Guess, guess_inputs
from onnxdiff.recording.places import user_line
from onnxdiff.recording.raising import Raised
from onnxdiff.recording.replay import NativeStep
from onnxdiff.recording.rerun import BaseListener, Invocation, LayerStep, Read, Stored
from onnxdiff.recording.snapshot import RandomState, Snapshot
from onnxdiff.recording.tape import Tape

_READERS = {"array": "numpy", "address": "custom kernel"}
"""What the hidden code behind each kind of read is called."""


class Recorder(BaseListener):
    """Makes its accesses in the same order as `AccessListener`."""

    def __init__(self, converter: Converter, model: Model, tape: Tape, before: Snapshot) -> None:
        self.readouts: list[Readout] = []
        self.remarks: list[Remark] = []
        self.guesses: list[Guess] = []
        self.unknown_tensors: list[weakref.ref[Any]] = []
        """The tensors that came from nowhere."""
        self.unchanged: dict[str, str] = {}
        """For the result of a call that only handed its operand back, the value that it started from."""
        self.accessed: list[str] = []
        """The value of each access."""
        self.gave_addresses = False
        self.raised: Raised | None = None
        """The last exception, which the model may have caught."""
        self._converter = converter
        self._tape = tape
        self._parameters = before.parameters
        self._in_place = before.in_place
        self._paths = {id(layer): path for path, layer in reversed(list(converter.modules(model).items()))}
        self._stack: list[Invocation] = []

    def run(self, model: Model, entry: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Record `entry`, a function around the model, as the outermost layer."""
        with self._converter.listening(self):
            return self._invoke(model, entry, args, kwargs, lambda: entry(*args, **kwargs))

    def module(self, module: Model, args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Callable[[], Any]) -> Any:
        return self._invoke(module, module, args, kwargs, proceed)

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        with self.paused():
            inputs = tuple(self._see(operand, operation.name) for operand in operands)
            traits = tuple(self._converter.traits(operand) for operand in operands)
            generators = self._converter.random_state()
            for position in may_write(operation, len(operands)):
                self._in_place.copy_before_writing(operands[position])
            try:
                result = proceed()
            except Exception as error:
                place = self._place(operation.name)
                call = Call(len(self._tape.calls), place, operation.arguments, inputs, operation.roles, ())
                step = NativeStep(self._converter, operation, traits, (), (), (), None)
                self.raised = Raised(error, place.module, call, step)
                raise
            returned = select(result, self._converter.is_tensor)
            if operation.imports and self._reader().has_arrays:
                for tensor in returned:
                    self.accessed.append(self._add_hidden(tensor, operation.name, operation.name))
                self.accessed.extend(inputs)
            else:
                made = self._add_call(operation, operands, inputs, traits, returned, generators)
                self.accessed.extend(made[id(tensor)] for tensor in returned)
                self.accessed.extend(made.get(id(each), value) for each, value in zip(operands, inputs, strict=True))
            return result

    def read(self, tensor: Tensor, into: ReadInto, proceed: Callable[[], Any]) -> Any:
        with self.paused():
            value, current = self._see(tensor, into), self._stack[-1]
            if into == "array":
                self._in_place.copy_before_writing(tensor)  # The array may share its memory.
            result = proceed()
            place = self._place(_READERS.get(into, type(result).__name__))
            if into != "number":
                read = current.reads.setdefault(value, Read(len(self.accessed) - 1, place))
                read.used, read.place = False, place
                read.is_array |= into == "array"
            # An address tells Python nothing of the values.
            if into == "address":
                self.gave_addresses = True
            else:
                current.made_number |= not isinstance(result, bool)
                self.readouts.append(Readout(value, place, len(self._tape.calls)))
            return result

    def remark(self, message: str) -> None:
        if all(remark.message != message for remark in self.remarks):
            self.remarks.append(Remark(message, self._place("")))

    def _invoke(
        self, layer: Model, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Any
    ) -> Any:
        outer = self._stack[-1] if self._stack else None

        def stored(leaf: Any) -> Any:
            if not self._converter.is_tensor(leaf):
                return leaf
            return Stored(
                self._see(leaf, "arguments", verify=bool(outer and outer.reads)), self._converter.traits(leaf)
            )

        with self.paused():
            start = len(self.accessed)
            path = self._paths.get(id(layer), outer.path if outer else "")
            arguments = map_leaves((args, kwargs), stored)
            current = Invocation(path, layer, run, arguments, RandomState.now(self._converter), start)
        self._stack.append(current)
        try:
            result = proceed()
            with self.paused():
                tensors = select(result, self._converter.is_tensor)
                for tensor in tensors:
                    self._see(tensor, "result", verify=bool(current.reads) or not current.path)
                if outer and (not tensors or select(result, _is_array)):
                    outer.reads |= current.reads
            return result
        except Exception as error:
            if self.raised is None or not self._ends_with(error, self.raised):
                self.raised = Raised(error, path)
            raise
        finally:
            self._stack.pop()

    def _ends_with(self, error: Exception, raised: Raised) -> bool:
        """Whether the error is that one, or a handler made it of that one and no call came between."""
        is_last = raised.call is None or raised.call.index == len(self._tape.calls)
        return raised.error is error or (is_last and raised.error in chain_of(error))

    def _see(self, tensor: Tensor, occasion: str, *, verify: bool = True) -> str:
        """The value that the tensor holds, with a call added first if hidden code made or changed it."""
        value = self._tape.value_of(tensor)
        if value is None:
            value = None if self._reader().has_arrays else self._tape.value_of_alias(tensor)
            if value is None:
                self.unknown_tensors.append(weakref.ref(tensor))
                value = self._add_hidden(tensor, occasion)
        elif verify and not self._tape.holds(tensor, value):
            value = self._add_hidden(tensor, occasion, overwritten=value)
        self.accessed.append(value)
        return value

    def _add_call(
        self,
        operation: Operation,
        operands: Sequence[Tensor],
        inputs: tuple[str, ...],
        traits: tuple[Traits, ...],
        returned: list[Tensor],
        generators: Any,
    ) -> dict[int, str]:
        """Gives the new values by their tensors' ids. What makes no value, such as a query, is no call."""
        written = self._written(operation, operands, inputs, traits, returned)
        unreturned = tuple(position for position in written if not _among(operands[position], returned))
        tensors = returned + [operands[position] for position in unreturned]
        if not tensors:
            return {}
        place = self._place(operation.name)
        outputs = tuple(self._tape.add_value(tensor, "result") for tensor in tensors)
        for tensor, output in zip(tensors, outputs, strict=True):
            if _among(tensor, [operands[position] for position in written]):
                self._tape.note_write(tensor, output, place)
            elif same := [value for value, operand in zip(inputs, operands, strict=True) if operand is tensor]:
                self.unchanged[output] = self.unchanged.get(same[0], same[0])
        for value, each in zip(inputs, traits, strict=True):
            self._tape.note_gradient_flag(value, each)
        drew = self._converter.random_state() != generators
        state = replace(RandomState.now(self._converter), framework=generators) if drew else None
        results = tuple(self._converter.traits(tensor) for tensor in tensors)
        has_float = bool(select(operation.arguments, lambda leaf: isinstance(leaf, float)))
        if operation.differentiates:
            operation, further = with_its_path(self._converter, self._tape, operation, inputs)
            inputs, traits = (*inputs, *further), (*traits, *further.values())
        self._tape.add_call(
            NativeStep(self._converter, operation, traits, results, written, unreturned, state),
            place=place,
            arguments=operation.arguments,
            inputs=inputs,
            roles=operation.roles,
            outputs=outputs,
            random=drew or operation.random,
            follows_readout=has_float and self._stack[-1].made_number,
        )
        return dict(zip(map(id, tensors), outputs, strict=True))

    def _written(
        self,
        operation: Operation,
        operands: Sequence[Tensor],
        inputs: Sequence[str],
        traits: Sequence[Traits],
        returned: Sequence[Tensor],
    ) -> tuple[int, ...]:
        """The operands that the call wrote to, without those that changed only as views of such an operand."""
        written = list(operation.writes)
        for position in sorted(range(len(operands)), key=lambda each: not _among(operands[each], returned)):
            if position in written or self._tape.holds(operands[position], inputs[position]):
                continue
            if not any(AliasWrite(traits[position], traits[other]).overlaps() for other in written):
                written.append(position)
        return tuple(sorted(written))

    def _add_hidden(self, tensor: Tensor, occasion: str, op: str | None = None, overwritten: str | None = None) -> str:
        around = self._reader()
        accessed = self.accessed[around.start :]
        certain, candidates = guess_inputs(around, accessed, self._tape.consumed, self._parameters, overwritten)
        step = LayerStep(self._converter, self._tape.arrays, around, certain, self._parameters, len(accessed), occasion)
        # The tensor shows only where it is used, and the last readout is the better clue to where it was made.
        fresh = [read for read in around.reads.values() if not read.used]
        reader = next((read.place.op for read in reversed(around.reads.values())), "hidden code")
        place = fresh[-1].place if fresh and not op else self._place(op or reader)
        for read in fresh:
            read.used = True
        output = self._tape.add_value(tensor, "result")
        if overwritten is not None:
            self._tape.note_write(tensor, output, place)
        now, then = RandomState.now(self._converter), around.random_state
        call = self._tape.add_call(
            step,
            place=place,
            arguments={},
            inputs=tuple(source.value for source in certain),
            roles=(),
            outputs=(output,),
            opaque_reason=f"code outside {self._converter.name}'s own functions computed it, such as NumPy or C++",
            random=(now.numpy, now.python) != (then.numpy, then.python),
        )
        self.guesses.append(Guess(call.index, step, candidates))
        return output

    def _reader(self) -> Invocation:
        """The layer whose readouts hidden code can use here: this one, or the one that handed it an array."""
        for invocation in reversed(self._stack):
            if invocation.reads:
                return invocation
            if not select(invocation.arguments, _is_array):
                break
        return self._stack[-1]

    def _place(self, op: str) -> Place:
        return Place(self._stack[-1].path, op, *user_line(self._converter.name, Recorder.run.__code__))


def may_write(operation: Operation, operands: int) -> Sequence[int]:
    if operation.arguments.get("max_norm"):  # Such an embedding rescales its table, and says so by no name.
        return range(operands)
    return [*operation.writes, *(at for at, role in enumerate(operation.roles) if role in ("out", "output"))]


def _among(tensor: Tensor, tensors: Sequence[Tensor]) -> bool:
    return any(tensor is each for each in tensors)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray | np.generic)
