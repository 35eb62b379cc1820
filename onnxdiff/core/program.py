"""Recorded calls in a row: the one form in which any group of calls is run again."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Arguments, Call
from onnxdiff.core.operations import label

Key = Hashable
"""Names a value in one program: a capture's value by its name, an earlier region by its index."""
T = TypeVar("T")
_RATES = ("dropout", "dropout_p")


@dataclass(frozen=True)
class Instruction:
    call: Call
    operands: tuple[Key, ...]
    results: tuple[Key, ...]
    overrides: Arguments = field(default_factory=dict)
    """Arguments that replace the recorded ones."""


@dataclass(frozen=True)
class Program:
    instructions: tuple[Instruction, ...]
    outputs: tuple[Key, ...]

    @staticmethod
    def of(calls: Iterable[Call], outputs: Iterable[Key], feeds: Mapping[Any, Key] | None = None) -> "Program":
        """`feeds` has other keys for some operands, by the reading call's index and the value's name."""
        keys = feeds or {}
        instructions = (Instruction(c, tuple(keys.get((c.index, x), x) for x in c.inputs), c.outputs) for c in calls)
        return Program(tuple(instructions), tuple(keys.get((None, each), each) for each in outputs))

    @property
    def leaves(self) -> list[Key]:
        """What it reads and does not compute."""
        computed = {key for each in self.instructions for key in each.results}
        read = [*(key for each in self.instructions for key in each.operands), *self.outputs]
        return [key for key in dict.fromkeys(read) if key not in computed]

    def overriding(self, arguments: Callable[[Call], Arguments]) -> "Program":
        changed = (replace(each, overrides={**each.overrides, **arguments(each.call)}) for each in self.instructions)
        return Program(tuple(changed), self.outputs)

    def run(self, step: Callable[[Instruction, list[T]], Sequence[T]], leaf: Callable[[Any], T]) -> list[T]:
        """The outputs, given how to run one instruction. A value is dropped after its last use."""
        last_use = {key: each for each in self.instructions for key in each.operands}
        kept = set(self.outputs)
        values: dict[Key, T] = {}
        for each in self.instructions:
            values |= {key: leaf(key) for key in dict.fromkeys(each.operands) if key not in values}
            values.update(zip(each.results, step(each, [values[key] for key in each.operands]), strict=True))
            for key in set(each.operands) - kept:
                if last_use[key] is each:
                    del values[key]
        return [values[key] if key in values else leaf(key) for key in self.outputs]


@dataclass(frozen=True)
class BackwardPass:
    """A program with all that its framework needs to take its gradients. Floats may be in other types than recorded."""

    program: Program
    leaves: Mapping[Key, np.ndarray]
    wanted: tuple[Key, ...]
    """The leaves that take a gradient."""
    upstream: tuple[np.ndarray, ...]
    """A gradient for each output."""

    @staticmethod
    def of(
        program: Program,
        leaf: Callable[[Any], np.ndarray],
        wanted: Callable[[Any], bool],
        upstream: Iterable[np.ndarray],
    ) -> "BackwardPass":
        leaves = {key: np.asarray(leaf(key)) for key in program.leaves}
        floats = tuple(key for key, array in leaves.items() if is_float(array.dtype) and wanted(key))
        return BackwardPass(program, leaves, floats, tuple(upstream))

    @property
    def arrays(self) -> list[np.ndarray]:
        return [*self.leaves.values(), *self.upstream]

    def on(self, arrays: Sequence[np.ndarray]) -> "BackwardPass":
        """The same, with others in place of `arrays`."""
        return replace(
            self, leaves=dict(zip(self.leaves, arrays, strict=False)), upstream=tuple(arrays[len(self.leaves) :])
        )


@dataclass(frozen=True)
class Gradients:
    arrays: Mapping[Key, np.ndarray]
    """For the leaves at which a gradient arrives."""
    cuts: tuple[int, ...] = ()
    """The calls whose operands take a gradient and whose results pass none back."""


Differentiate = Callable[[BackwardPass], Gradients]
"""Runs a program natively, forward and backward, or raises `NotEvaluable`."""


class Replay(Protocol):
    def __call__(
        self, call: int, inputs: Sequence[np.ndarray], overrides: Arguments | None = None, *, contiguous: bool = False
    ) -> tuple[np.ndarray, ...]:
        """Run a recorded call natively on these inputs, with some arguments replaced, or raise `NotEvaluable`.

        The inputs may have other shapes and float types than the recorded ones. They get the recorded strides unless
        `contiguous`. A random call draws what it drew when recorded.
        """


def without_dropout(call: Call) -> dict[str, float]:
    """The arguments that switch a call's dropout off. Masks are compared apart, by their statistics."""
    return dict.fromkeys(dropout_rates(call.place.op, call.arguments), 0.0) if call.random else {}


def leaves_order_open(call: Call) -> bool:
    """Whether its results may come in any order."""
    return call.arguments.get("sorted") is False


def is_plain_dropout(call: Call) -> bool:
    """Whether the call drops elements and does nothing else."""
    return call.random and "dropout" in label(call.place.op) and len(call.inputs) == len(call.outputs) == 1


def dropout_rates(op: str, arguments: Arguments) -> list[str]:
    """The names of the arguments that are dropout rates."""
    rates = ("p", *_RATES) if "dropout" in label(op) else _RATES
    return [name for name in rates if isinstance(arguments.get(name), float)]
