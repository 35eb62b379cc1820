"""What a trial does to a running model: it sets the random draws and the precision, watches calls, and ends loops."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxdiff.core.arrays import is_float, real
from onnxdiff.core.converter import Converter, Operation, ReadInto, Tensor
from onnxdiff.core.distributions import at_quantiles, is_known, quantiles
from onnxdiff.core.nested import select
from onnxdiff.core.program import dropout_rates
from onnxdiff.core.trial import Trial
from onnxdiff.errors import NotEvaluable
from onnxdiff.recording.index_guard import refuse_out_of_range
from onnxdiff.recording.places import user_line
from onnxdiff.recording.rerun import BaseListener
from onnxdiff.recording.runs import run_with_loss

_MOST_READS = 10_000


class TrialListener(BaseListener):
    def __init__(self, converter: Converter, trial: Trial, usual_reads: int) -> None:
        self._converter, self._trial = converter, trial
        self._draws: Counter[int] = Counter()
        self._reads_left = _MOST_READS + 100 * usual_reads
        self._latest = [deque[np.ndarray](maxlen=each.later + 1) for each in trial.watched]
        self._in_line = [deque[np.ndarray](maxlen=each.later_in_line + 1) for each in trial.watched]

    def scores(self) -> list[np.ndarray]:
        kept = (in_line or latest for in_line, latest in zip(self._in_line, self._latest, strict=True))
        return [np.sort(real(results[0]), axis=None) if results else np.zeros(0) for results in kept]

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        with self.paused():
            refuse_out_of_range(self._converter, operation, operands)
            # The rates are judged in the regions. No stream can reach the masks of a fused kernel.
            rates = dropout_rates(operation.name, operation.arguments) if self._trial.same_draws else []
            overrides = {name: 0.0 for name in rates if operation.arguments[name]}
            if self._trial.float64:
                operands = self._widened(operands, operation)
            result = operation.run(operands, overrides) if overrides or self._trial.float64 else proceed()
            if self._trial.same_draws and self._converter.is_tensor(result):
                self._redraw(operation, operands, result)
            self._watch(operation, result)
            if self._trial.float64 and not operation.writes:
                return self._cast("float64", result) if self._converter.is_tensor(result) else result
            return result

    def read(self, tensor: Tensor, into: ReadInto, proceed: Callable[[], Any]) -> Any:
        """A loop that waits for its values to settle may wait for ever on other ones."""
        self._reads_left -= 1
        if self._reads_left < 0:
            raise NotEvaluable("a loop in the model does not end")
        return super().read(tensor, into, proceed)

    def _watch(self, operation: Operation, result: Any) -> None:
        for watched, latest, in_line in zip(self._trial.watched, self._latest, self._in_line, strict=True):
            if watched.operation == operation.name:
                tensors = list(select(result, self._converter.is_tensor))
                is_there = user_line(self._converter.name, run_with_loss.__code__) == watched.line
                results = in_line if is_there else latest
                results.extend(np.array(self._converter.to_array(tensor)) for tensor in tensors[:1])

    def _redraw(self, operation: Operation, operands: Sequence[Tensor], result: Tensor) -> None:
        if not is_known(operation.name):
            return
        traits, roles = self._converter.traits(result), zip(operation.roles, operands, strict=False)
        arguments = {**operation.arguments, **{role: self._converter.to_array(each) for role, each in roles}}
        size = int(np.prod(traits.shape))
        drawn = at_quantiles(operation.name, arguments, quantiles(size, self._draws[size]).reshape(traits.shape))
        self._draws[size] += 1
        if drawn is not None:
            self._converter.assign(result, np.asarray(drawn, traits.dtype))

    def _widened(self, operands: Sequence[Tensor], operation: Operation) -> list[Tensor]:
        """What is written in place must stay the tensor that it is, so there its type goes for all."""
        written = [self._converter.traits(operands[position]).dtype for position in operation.writes]
        return [self._cast(next(filter(is_float, written), "float64"), operand) for operand in operands]

    def _cast(self, dtype: str, tensor: Tensor) -> Tensor:
        traits = self._converter.traits(tensor)
        wanted = "complex128" if traits.dtype == "complex64" and dtype == "float64" else dtype
        if traits.dtype == wanted or not (is_float(traits.dtype) or wanted == "complex128"):
            return tensor
        return self._converter.to_tensor(self._converter.to_array(tensor).astype(wanted), traits.device)
