"""Keep an index that is out of range away from a GPU, where it breaks every later call of the process.

Which operand is an index, and into what, is the framework's knowledge. So the call is tried on the CPU first, where
the same mistake is an ordinary exception.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Arguments
from onnxdiff.core.converter import Converter, Operation, Tensor
from onnxdiff.core.operations import label
from onnxdiff.errors import NotEvaluable, short_reason
from onnxdiff.recording.rerun import BaseListener
from onnxdiff.recording.snapshot import drawing_from

# Their CUDA kernels assert that floats are probabilities.
_OF_PROBABILITIES = frozenset({"bceloss", "bernoulli", "binarycrossentropy", "multinomial"})


class IndexGuard(BaseListener):
    """Ends a run of a whole model with `NotEvaluable`, before its first call that has an index out of range."""

    def __init__(self, converter: Converter) -> None:
        self._converter = converter

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        with self.paused():
            refuse_out_of_range(self._converter, operation, operands)
            return proceed()


def refuse_out_of_range(
    converter: Converter, operation: Operation, operands: Sequence[Tensor], overrides: Arguments | None = None
) -> None:
    """Raise `NotEvaluable` if the CPU refuses the call for its operands' values, and they lie on a GPU."""
    traits = [converter.traits(operand) for operand in operands]
    if all(each.device == "cpu" for each in traits):
        return
    of_probabilities = label(operation.name) in _OF_PROBABILITIES
    checked = [at for at, each in enumerate(traits) if of_probabilities or each.dtype in ("int32", "int64")]
    # A call that is never exported is custom code, which may not survive a tensor on the CPU.
    if not checked or operation.key is None:
        return
    # Zero is an index into anything. The CPU lacks many kernels for 16 bits, and needs no weight's values.
    fills = [np.float32(0.5) if is_float(each.dtype) else np.zeros((), each.dtype) for each in traits]
    harmless = [np.broadcast_to(fill, each.shape) for fill, each in zip(fills, traits, strict=True)]
    given = list(harmless)
    for position in checked:
        given[position] = converter.to_array(operands[position]).astype(harmless[position].dtype)
    failure = _failure_on_cpu(converter, operation, given, overrides or {})
    # What fails on harmless values too has no CPU kernel, or is refused before any kernel starts.
    if failure and not _failure_on_cpu(converter, operation, harmless, overrides or {}):
        raise NotEvaluable(failure)


def _failure_on_cpu(
    converter: Converter, operation: Operation, arrays: Sequence[np.ndarray], overrides: Arguments
) -> str | None:
    with converter.default_device("cpu"), drawing_from(None, converter):
        try:
            operation.run([converter.to_tensor(array, "cpu") for array in arrays], overrides)
        except Exception as error:
            return short_reason(error)
    return None
