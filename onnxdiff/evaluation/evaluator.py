"""A capture with its audit, and the means to run its calls again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Arguments, Call, Capture
from onnxdiff.core.fragment import Fragment
from onnxdiff.errors import NotEvaluable
from onnxdiff.sides.side import Replay


class _Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class Evaluator:
    capture: Capture
    audits: Sequence[Audit]
    replay: Replay | None

    def fragment_for(self, call: Call, inputs: Sequence[_Shaped]) -> Fragment | None:
        """The fragment, if it says what the call is meant to compute on inputs of these shapes."""
        trusted = self.audits[call.index].result not in ("opaque", "exporter")
        shapes = [self.capture.values[name].shape for name in call.inputs]
        return call.fragment if trusted and shapes == [array.shape for array in inputs] else None

    def in_own_types(self, call: Call, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            return [
                array.astype(self.capture.tensors[name].dtype, copy=False)
                for name, array in zip(call.inputs, inputs, strict=True)
            ]

    def run(self, call: Call, inputs: Sequence[np.ndarray], overrides: Arguments | None = None) -> Sequence[np.ndarray]:
        """The call's native results."""
        if self.replay is None:
            raise NotEvaluable(f"{call.place.op} can only be run by its framework, and this side is not live")
        results = self.replay(call.index, inputs, overrides)
        if len(results) != len(call.outputs):
            raise NotEvaluable(f"{call.place.op} gives another number of results on these inputs")
        return results
