"""Run recorded calls in a row, in their own framework and with its gradients on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Arguments, Call, Capture
from onnxdiff.core.converter import Converter, Tensor, Traits
from onnxdiff.core.layout import dense_strides
from onnxdiff.core.program import BackwardPass, Gradients, Instruction, Key
from onnxdiff.errors import NotEvaluable, short_reason
from onnxdiff.recording.aliases import AliasWrite
from onnxdiff.recording.index_guard import refuse_out_of_range
from onnxdiff.recording.replay import NativeStep
from onnxdiff.recording.tape import Step, Tape

Watch = Callable[[Sequence[str], Sequence[Tensor]], None]
"""Is shown the results of each call, with their names."""


@dataclass(frozen=True)
class Differentiator:
    """The `Differentiate` of one recording."""

    converter: Converter
    capture: Capture
    steps: tuple[Step, ...]

    def __call__(self, request: BackwardPass, watch: Watch | None = None) -> Gradients:
        try:
            return self._run(request, watch)
        except NotEvaluable:
            raise
        except Exception as error:
            raise NotEvaluable(short_reason(error)) from error

    def _run(self, request: BackwardPass, watch: Watch | None) -> Gradients:
        converter, cuts = self.converter, []
        leaves = {key: self._leaf(request, key) for key in request.leaves}

        def run(each: Instruction, operands: list[Tensor]) -> list[Tensor]:
            if isinstance(step := self.steps[each.call.index], NativeStep | AliasWrite):
                results = chained(converter, step, operands, each.overrides)
            else:
                results = self._outside(each.call, operands)
            if watch:
                watch(each.call.outputs, results)
            floats = [x for x in results if is_float(converter.traits(x).dtype)]
            if floats and self._takes_gradient(operands) and not self._takes_gradient(floats):
                cuts.append(each.call.index)
            return results

        ends = zip(request.program.run(run, leaves.__getitem__), request.upstream, strict=True)
        found = zip(leaves, backward(converter, list(ends), list(leaves.values())), strict=True)
        return Gradients({key: array for key, array in found if array is not None}, tuple(cuts))

    def _takes_gradient(self, tensors: Sequence[Tensor]) -> bool:
        return any(self.converter.traits(each).requires_grad for each in tensors)

    def _leaf(self, request: BackwardPass, key: Key) -> Tensor:
        array = request.leaves[key]
        strides = dense_strides(array.shape)
        like = Traits(array.shape, array.dtype.name, self.capture.environment["device"], strides, 0, 0, False)
        reader = next((each for each in request.program.instructions if key in each.operands), None)
        if reader and isinstance(step := self.steps[reader.call.index], NativeStep):
            recorded = step.traits[reader.operands.index(key)]
            # The elements of a broadcast view share memory, and could not each have a gradient.
            like = replace(like, device=recorded.device) if 0 in recorded.strides else recorded
        return self.converter.to_tensor(array, like.device, replace(like, requires_grad=key in request.wanted))

    def _outside(self, call: Call, operands: Sequence[Tensor]) -> list[Tensor]:
        """What passes through NumPy comes back without a gradient. An extension's operator may have one."""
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
    refuse_out_of_range(converter, step.operation, operands, overrides)
    with step.drawing():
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
