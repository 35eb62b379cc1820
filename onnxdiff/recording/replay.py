"""Run recorded calls again in their own framework, on other inputs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxdiff.core.capture import Arguments
from onnxdiff.core.converter import Converter, Operation, Tensor, Traits
from onnxdiff.core.layout import dense_strides
from onnxdiff.core.nested import select
from onnxdiff.errors import NotEvaluable, short_reason
from onnxdiff.recording.index_guard import refuse_out_of_range
from onnxdiff.recording.snapshot import RandomState, drawing_from
from onnxdiff.recording.tape import Step


@dataclass(frozen=True)
class NativeStep:
    """One call that the converter told of."""

    converter: Converter
    operation: Operation
    traits: tuple[Traits, ...]
    results: tuple[Traits, ...]
    written: tuple[int, ...]
    unreturned: tuple[int, ...]
    """The written operands that follow the returned tensors as outputs."""
    random_state: RandomState | None
    never_draws: bool = False
    """Then the generators need not be saved around it, which takes longer than a small call."""

    def drawing(self) -> AbstractContextManager[None]:
        return nullcontext() if self.never_draws else drawing_from(self.random_state, self.converter)

    def outputs(
        self, operands: Sequence[Tensor], is_tensor: Callable[[Any], bool], overrides: Arguments | None = None
    ) -> list[Tensor]:
        returned = select(self.operation.run(operands, overrides or {}), is_tensor)
        return returned + [operands[position] for position in self.unreturned]

    def __call__(
        self, inputs: Sequence[np.ndarray], overrides: Arguments | None, contiguous: bool
    ) -> tuple[np.ndarray, ...]:
        operands = [
            self.converter.to_tensor(array, traits.device, _packed(traits) if contiguous else traits)
            for array, traits in zip(inputs, self.traits, strict=True)
        ]
        if any(traits.device != "cpu" for traits in self.traits):
            refuse_out_of_range(self.converter, self.operation, operands, overrides)
        with self.drawing():
            outputs = self.outputs(operands, self.converter.is_tensor, overrides)
        return tuple(self.converter.to_array(output) for output in outputs)


@dataclass(frozen=True)
class Replayer:
    """The `Replay` of one recording."""

    steps: tuple[Step, ...]

    def __call__(
        self, call: int, inputs: Sequence[np.ndarray], overrides: Arguments | None = None, *, contiguous: bool = False
    ) -> tuple[np.ndarray, ...]:
        step = self.steps[call]
        try:
            return step(inputs, overrides, contiguous)
        except NotEvaluable:
            raise
        except Exception as error:
            raise NotEvaluable(short_reason(error)) from error


def _packed(traits: Traits) -> Traits:
    return replace(traits, strides=dense_strides(traits.shape), offset=0)
