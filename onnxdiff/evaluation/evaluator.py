"""Run the calls of one audited capture again: by their fragments where those are trusted, and else natively."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np

from onnxdiff.core.arrays import rounds, same_bits
from onnxdiff.core.audit import Audit, AuditsOnDemand
from onnxdiff.core.capture import Arguments, Call, Capture
from onnxdiff.core.fragment import Fragment
from onnxdiff.core.framework import Framework
from onnxdiff.core.operations import label
from onnxdiff.core.program import (
    BackwardPass,
    Differentiate,
    Gradients,
    Instruction,
    Key,
    Replay,
    is_plain_dropout,
    without_dropout,
)
from onnxdiff.core.registry import framework_named
from onnxdiff.core.views import View, read
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference.blocks import run_in_blocks
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.reference.emulation import Emulation, emulate
from onnxdiff.reference.evaluate import evaluate, move
from onnxdiff.reference.opaque import bound_opaque

Method = Literal["reference", "checked", "native", "bare", "float64"]
"""Where a call's result comes from.

reference: its fragment in float64, or a native replay if it has no trusted one.
checked: the same, but a fragment must first agree with a native replay on this very input.
native: a native replay, with the bound of its fragment.
bare: a native replay, with no bound.
float64: a native replay in float64, or else its fragment, with no bound.
"""
Arrays = Sequence[np.ndarray]
T = TypeVar("T")
Operands = Sequence[np.ndarray | View]
_COUNTING = ("histc", "bincount", "onehot")


@dataclass(frozen=True)
class Evaluator:
    """Every method raises `NotEvaluable` where the side cannot do what is asked."""

    capture: Capture
    audits: Sequence[Audit]
    replay: Replay | None = None
    differentiate: Differentiate | None = None
    live: bool = False
    """It is a model that runs here, so the source files that its calls name are its own."""

    @property
    def framework(self) -> Framework:
        return framework_named(self.capture.environment["framework"])

    def assuming(self, result: Literal["clean", "opaque"]) -> "Evaluator":
        """With this result for the calls that have not been audited yet. It starts no audit."""
        if not isinstance(self.audits, AuditsOnDemand):
            return self
        return replace(
            self, audits=[each or Audit(result, detail="--only leaves it out.") for each in self.audits.done]
        )

    def trusts(self, call: Call) -> bool:
        return call.fragment is not None and self.audits[call.index].confirms_fragment

    def fragment_for(self, call: Call, inputs: Sequence[np.ndarray | View | Bounded] | None = None) -> Fragment | None:
        """The trusted fragment, unless the inputs have other shapes than the recorded ones."""
        fits = inputs is None or [self.capture.values[name].shape for name in call.inputs] == [x.shape for x in inputs]
        return call.fragment if fits and self.trusts(call) else None

    def runtime_fragment(self, call: Call, inputs: Operands | None = None) -> Fragment | None:
        """The same, if ONNX Runtime gets it right too."""
        return None if self.audits[call.index].result == "runtime" else self.fragment_for(call, inputs)

    def native(self, call: Call, inputs: Arrays, overrides: Arguments | None = None) -> Arrays:
        if self.replay is None:
            if overrides and overrides == without_dropout(call) and is_plain_dropout(call):
                return inputs
            raise NotEvaluable(f"{call.place.op} can only be run by its framework, and this side is a stored capture")
        results = self.replay(call.index, inputs, overrides)
        if len(results) != len(call.outputs):
            raise NotEvaluable(f"{call.place.op} gives another number of results on these inputs")
        return results

    def plain(self, each: Instruction, inputs: Operands) -> Arrays:
        """Quickly, in the call's own dtypes and with no bound. A fragment goes to its weight, which may be large."""
        if not each.overrides and (fragment := self.runtime_fragment(each.call, inputs)):
            if self._is_exact_as_recorded(each.call, inputs):
                return [self.capture.tensors[name] for name in each.call.outputs]
            with suppress(NotEvaluable):
                return _at_the_weight(partial(_run, fragment), inputs)
        return self.native(each.call, self._in_own_types(each.call, [*map(read, inputs)]), each.overrides)

    def bounded(
        self,
        each: Instruction,
        operands: Sequence[Bounded | View],
        method: Method = "reference",
        *,
        against_native: bool = False,
        emulated: Emulation | None = None,
    ) -> Sequence[Bounded]:
        """`against_native` widens a float64 result's bound to a kernel's. `emulated` narrows the products."""
        call = each.call
        if method == "reference" and not (each.overrides or emulated) and any(isinstance(x, View) for x in operands):
            with suppress(NotEvaluable):
                if fragment := self.fragment_for(call, operands):
                    return _at_the_weight(partial(_evaluate, fragment, against_native), operands)
        inputs = [*map(fetched, operands)]
        values = [bounded.value for bounded in inputs]

        def native() -> list[Bounded]:
            return [exact(array) for array in self.native(call, self._in_own_types(call, values), each.overrides)]

        if method == "bare":
            return native()
        if label(call.place.op) in _COUNTING and all(map(_is_whole, inputs)) and self.replay:
            # Counts of tokens are exact, though they may pass through floats. A bound would make them uncertain.
            counts = native()
            if all(map(_is_whole, counts)):
                return counts
        if method == "float64":
            return self._in_float64(each, [Bounded(x).widened() for x in values])
        if not each.overrides and (fragment := self.fragment_for(call, values)):
            try:
                if emulated:
                    return emulate(fragment, inputs, emulated)
                if method == "reference" or fragment.moves_only:
                    return evaluate(fragment, inputs, native=against_native)
                expected = evaluate(fragment, inputs, native=True)
            except NotEvaluable:
                pass
            else:
                if method == "native":
                    return [replace(got, error=bound.error) for got, bound in zip(native(), expected, strict=True)]
                # A result whose size follows the data, as that of NMS does, can differ in its shape.
                pairs = zip(native(), expected, strict=True)
                if all(got.shape == bound.shape and deviation(got, bound).agrees for got, bound in pairs):
                    return evaluate(fragment, inputs, native=against_native)
        dtypes = [self.capture.values[name].dtype for name in call.inputs]
        return bound_opaque(lambda arrays: tuple(self.native(call, arrays, each.overrides)), inputs, dtypes)

    def gradients(self, request: BackwardPass) -> Gradients:
        if self.differentiate is None:
            raise NotEvaluable("only a live model can take a gradient, and this side is a file")
        return self.differentiate(request)

    def dense_gradients(self, request: BackwardPass) -> dict[Key, np.ndarray]:
        """The wanted gradients, with zeros where none arrives."""
        found = self.gradients(request).arrays
        return {key: found[key] if key in found else np.zeros_like(request.leaves[key]) for key in request.wanted}

    def bounded_gradients(self, request: BackwardPass) -> dict[Key, Bounded]:
        """The wanted gradients, each with how far another honest implementation may be from it. This takes 8 runs."""
        results = bound_opaque(
            lambda arrays: tuple(self.dense_gradients(request.on(arrays)).values()),
            [exact(x) for x in request.arrays],
            [x.dtype.name for x in request.arrays],
        )
        return dict(zip(request.wanted, results, strict=True))

    def _is_exact_as_recorded(self, call: Call, inputs: Operands) -> bool:
        """Whether it has its recorded operands, and nothing rounds. The audit has then run this very fragment on them.

        Each step of a decoder reads a mask that all the steps before it have made longer.
        """
        audit = self.audits[call.index]
        values = (self.capture.values[name] for name in (*call.outputs, *call.inputs))
        # A capture may have been given another run's weights.
        if audit.result != "clean" or audit.excess or any(rounds(x.dtype) or x.kind == "parameter" for x in values):
            return False
        pairs = zip(inputs, call.inputs, strict=True)
        return all(isinstance(x, np.ndarray) and same_bits(x, self.capture.tensors[name]) for x, name in pairs)

    def _in_float64(self, each: Instruction, inputs: Sequence[Bounded]) -> list[Bounded]:
        fragment = None if each.overrides else self.fragment_for(each.call, inputs)
        if self.live and not (fragment and fragment.moves_only):
            with suppress(NotEvaluable):
                return [Bounded(x).widened() for x in self.native(each.call, [x.value for x in inputs], each.overrides)]
        if fragment is None:
            raise NotEvaluable(f"{each.call.place.op} cannot be run in float64")
        return [Bounded(result.value) for result in evaluate(fragment, inputs, native=False)]

    def _in_own_types(self, call: Call, inputs: Arrays) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            return [
                array.astype(self.capture.values[name].dtype, copy=False)
                for name, array in zip(call.inputs, inputs, strict=True)
            ]


def _run(fragment: Fragment, inputs: Arrays) -> Arrays:
    with np.errstate(all="ignore"):
        inputs = [array.astype(dtype, copy=False) for array, (_, dtype) in zip(inputs, fragment.inputs, strict=True)]
    return move(fragment, inputs) if fragment.moves_only else run_in_blocks(fragment, inputs)


def _evaluate(fragment: Fragment, native: bool, inputs: Sequence[Bounded | np.ndarray]) -> Sequence[Bounded]:
    return evaluate(fragment, [x if isinstance(x, Bounded) else exact(x) for x in inputs], native=native)


def _at_the_weight(run: Callable[[list[Any]], T], operands: Sequence[Any]) -> T:
    """Run in the process that holds the first weight among the operands, since that may be too large to copy."""
    for index, operand in enumerate(operands):
        if isinstance(operand, View):
            return operand.applied(_between, run, [*operands[:index]], [*map(read, operands[index + 1 :])])
    return run([*operands])


def _between(weight: np.ndarray, run: Callable[[list[Any]], T], before: list[Any], after: list[Any]) -> T:
    return run([*before, weight, *after])


def fetched(operand: Bounded | View) -> Bounded:
    return exact(operand.read()) if isinstance(operand, View) else operand


def _is_whole(x: Bounded) -> bool:
    return bool((x.value % 1 == 0).all() and (x.radius < 0.25).all())
