"""Run recorded calls in a row, in their own framework and with its gradients on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Protocol

import numpy as np

from onnxdiff.core.capture import Arguments, Capture
from onnxdiff.core.converter import Converter, Tensor, Traits
from onnxdiff.errors import NotEvaluable, short_reason
from onnxdiff.recording.aliases import AliasWrite
from onnxdiff.recording.replay import NativeStep
from onnxdiff.recording.snapshot import drawing_from
from onnxdiff.recording.tape import Step, Tape
from onnxdiff.reference.formats import is_float


@dataclass(frozen=True)
class Instruction:
    call: int
    operands: tuple[int, ...]
    """Slots. A program's leaves take the first slots, and each instruction's results the next."""
    overrides: Arguments


@dataclass(frozen=True)
class Program:
    wanted: tuple[bool, ...]
    """For each leaf, whether it takes a gradient."""
    instructions: tuple[Instruction, ...]
    ends: tuple[int, ...]
    """The slots that are given an upstream gradient."""


@dataclass(frozen=True)
class Gradients:
    arrays: tuple[np.ndarray | None, ...]
    """One for each leaf. None where no gradient arrives."""
    cuts: tuple[int, ...] = ()
    """The calls whose operands take a gradient and whose results pass none back."""


class Differentiate(Protocol):
    def __call__(self, program: Program, arrays: Sequence[np.ndarray]) -> Gradients:
        """Run a program natively, forward and backward, or raise `NotEvaluable`.

        The arrays are its leaves and then its upstream gradients. They may be in other float types than recorded.
        """


@dataclass(frozen=True)
class Differentiator:
    """The `Differentiate` of one recording."""

    converter: Converter
    capture: Capture
    steps: tuple[Step, ...]

    def __call__(self, program: Program, arrays: Sequence[np.ndarray]) -> Gradients:
        try:
            return self._run(program, arrays)
        except NotEvaluable:
            raise
        except Exception as error:
            raise NotEvaluable(short_reason(error)) from error

    def _run(self, program: Program, arrays: Sequence[np.ndarray]) -> Gradients:
        converter, count = self.converter, len(program.wanted)
        leaves = [self._leaf(program, slot, arrays[slot]) for slot in range(count)]
        slots, cuts = list(leaves), []
        for instruction in program.instructions:
            step, operands = self.steps[instruction.call], [slots[slot] for slot in instruction.operands]
            if isinstance(step, NativeStep | AliasWrite):
                results = chained(converter, step, operands, instruction.overrides)
            else:
                results = self._outside(instruction, operands)
            floats = [each for each in results if is_float(converter.traits(each).dtype)]
            if floats and self._takes_gradient(operands) and not self._takes_gradient(floats):
                cuts.append(instruction.call)
            slots += results
        ends = [(slots[slot], upstream) for slot, upstream in zip(program.ends, arrays[count:], strict=True)]
        return Gradients(tuple(backward(converter, ends, leaves)), tuple(cuts))

    def _takes_gradient(self, tensors: Sequence[Tensor]) -> bool:
        return any(self.converter.traits(each).requires_grad for each in tensors)

    def _leaf(self, program: Program, slot: int, array: np.ndarray) -> Tensor:
        strides = tuple(prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
        like = Traits(array.shape, array.dtype.name, self.capture.environment["device"], strides, 0, 0, False)
        reader = next((each for each in program.instructions if slot in each.operands), None)
        if reader and isinstance(step := self.steps[reader.call], NativeStep):
            recorded = step.traits[reader.operands.index(slot)]
            # The elements of a broadcast view share memory, and could not each have a gradient.
            like = replace(like, device=recorded.device) if 0 in recorded.strides else recorded
        return self.converter.to_tensor(array, like.device, replace(like, requires_grad=program.wanted[slot]))

    def _outside(self, instruction: Instruction, operands: Sequence[Tensor]) -> list[Tensor]:
        """What passes through NumPy comes back without a gradient. An extension's operator may have one."""
        call = self.capture.calls[instruction.call]
        if self._takes_gradient(operands) and any(self.capture.values[name].requires_grad for name in call.outputs):
            raise NotEvaluable("the gradient of code outside the framework's own functions cannot be replayed")
        arrays = self.steps[call.index]([self.converter.to_array(each) for each in operands], None, False)
        return [self.converter.to_tensor(array, self.capture.environment["device"]) for array in arrays]


def backward(
    converter: Converter, ends: Sequence[tuple[Tensor, np.ndarray]], leaves: Sequence[Tensor]
) -> list[np.ndarray | None]:
    """The leaves' gradients, given some results with their upstream gradients. No gradient stays on the leaves."""
    outputs, upstream = [], []
    for tensor, array in ends:
        if (traits := converter.traits(tensor)).requires_grad:
            outputs.append(tensor)
            upstream.append(
                converter.to_tensor(array.astype(traits.dtype, copy=False).reshape(traits.shape), traits.device)
            )
    if outputs:
        converter.backward(outputs, upstream)
    return [converter.take_gradient(leaf) for leaf in leaves]


def chained(
    converter: Converter, step: NativeStep | AliasWrite, operands: Sequence[Tensor], overrides: Arguments | None = None
) -> list[Tensor]:
    """A call's results, tied to its operands for the backward pass. The operands stay as they are."""
    if isinstance(step, AliasWrite):
        return [converter.pick(operands, step.sources())]
    operands = [converter.copy(each) if index in step.written else each for index, each in enumerate(operands)]
    with drawing_from(step.random_state, converter):
        return step.outputs(operands, converter.is_tensor, overrides)


def calls_between(tape: Tape, starts: Sequence[str], ends: Sequence[str]) -> Mapping[int, Step]:
    """The steps on a path from one of the first values to one of the second, by call index and in order."""
    reached, after = set(starts), []
    for call in tape.calls:
        if not reached.isdisjoint(call.inputs):
            reached.update(call.outputs)
            after.append(call)
    needed, found = set(ends), []
    for call in reversed(after):
        if not needed.isdisjoint(call.outputs):
            needed.update(call.inputs)
            found.append(call.index)
    return {index: tape.steps[index] for index in reversed(found)}
