"""A recorded model that can be run again, with any of its layers in reduced precision."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from onnxdiff.core.arrays import is_float, rms
from onnxdiff.core.capture import Call
from onnxdiff.core.fragment import Fragment
from onnxdiff.core.graph import Graph
from onnxdiff.core.operations import label
from onnxdiff.core.place import Place
from onnxdiff.core.program import Instruction, Program
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.explaining.jitter import EXACT, Jitter
from onnxdiff.explaining.modes import ReducedPrecision
from onnxdiff.explaining.products import PRODUCTS, RECURRENT, round_matrices, run_products
from onnxdiff.reference.formats import unit_roundoff
from onnxdiff.reference.runtime import run_fragment

Plan = Mapping[Place, ReducedPrecision]
"""The layers that run in reduced precision. A layer is all the calls made at one place."""
Arrays = tuple[np.ndarray, ...]

_OPAQUE_PRODUCTS = {"conv", "convtranspose", "einsum", "gru", "linear", "lstm", "matmul"}


@dataclass
class _Values:
    plan: Plan
    values: dict[str, np.ndarray] = field(default_factory=dict)
    narrow: dict[str, ReducedPrecision] = field(default_factory=dict)
    """The values that autocast would hold in 16 bits."""


class Network:
    """Calls run in ONNX Runtime, which never lowers precision by itself, and natively where ONNX does not tell."""

    def __init__(self, side: Evaluator, outputs: Sequence[str]) -> None:
        self._side = side
        self._graph = graph = Graph(side.capture, outputs)
        self._fragments: dict[int, Fragment | None] = {}
        self._measured: dict[int, list[float]] = defaultdict(list)
        for call in graph.calls:
            self._calibrate(call)
        self._products = {call.index for call in graph.calls if self._is_product(call)}
        self.layers = tuple(dict.fromkeys(call.place for call in graph.calls if call.index in self._products))
        last_use = {name: call.index for call in graph.calls for name in call.inputs}
        self._kept = set(outputs) | {
            name
            for call in graph.calls
            for name in call.outputs
            if not self._products.isdisjoint(range(call.index + 1, last_use.get(name, 0) + 1))
        }
        self._anchor: _Values | None = None

    def anchor(self, plan: Plan) -> None:
        """Keep this plan's values, so that a run of a similar one starts at the first layer that differs."""
        if self._anchor is None or self._anchor.plan != plan:
            self._anchor = self._run(plan, None, keep=True)

    def run(self, plan: Plan, draw: int | None = None) -> Arrays:
        """The outputs. With `draw`, as some other honest kernels might give them."""
        run = self._run(plan, None if draw is None else Jitter(draw), keep=False)
        return tuple(self._read(run, name) for name in self._graph.outputs)

    def _run(self, plan: Plan, jitter: Jitter | None, *, keep: bool) -> _Values:
        run, calls = _Values(plan), self._graph.calls
        if self._anchor and not jitter:
            old = self._anchor
            changed = (n for n, c in enumerate(calls) if plan.get(c.place) != old.plan.get(c.place))
            run, calls = _Values(plan, dict(old.values), dict(old.narrow)), calls[next(changed, len(calls)) :]
        wanted = list(self._kept if keep else self._graph.outputs)
        with np.errstate(all="ignore"):
            found = Program.of(calls, wanted).run(partial(self._step, run, jitter), partial(self._read, run))
        run.values = dict(zip(wanted, found, strict=True))
        return run

    def _read(self, run: _Values, name: str) -> np.ndarray:
        return run.values[name] if name in self._graph.producer else self._side.capture.tensors[name]

    def _step(self, run: _Values, jitter: Jitter | None, each: Instruction, inputs: list[np.ndarray]) -> Arrays:
        call, fragment = each.call, self._fragments[each.call.index]
        if call.index in self._products:
            mode = run.plan.get(call.place)
            results = self._product(call, inputs, mode, jitter)
        else:
            data = [name for name in self._graph.data_inputs(call) if is_float(self._side.capture.values[name].dtype)]
            mode = run.narrow[data[0]] if data and all(name in run.narrow for name in data) else None
            results = self._plain(call, inputs)
        if jitter and not (fragment and EXACT.issuperset(fragment.op_types)):
            errors = self._measured[call.index] or [0.0] * len(results)
            results = tuple(map(jitter.of_call, results, errors))
        for name in call.outputs:
            run.narrow.pop(name, None)
            if mode and mode.reach == "onward":
                run.narrow[name] = mode
        return tuple(map(mode.round, results)) if mode and mode.stores else results

    def _plain(self, call: Call, inputs: Sequence[np.ndarray]) -> Arrays:
        if fragment := self._fragments[call.index]:
            return run_fragment(fragment, inputs)
        recorded = self._side.capture.tensors
        if all(np.array_equal(x, recorded[name]) for x, name in zip(inputs, call.inputs, strict=True)):
            return tuple(recorded[name] for name in call.outputs)
        return tuple(np.array(result) for result in self._side.native(call, inputs))

    def _product(
        self, call: Call, inputs: Sequence[np.ndarray], mode: ReducedPrecision | None, jitter: Jitter | None
    ) -> Arrays:
        fragment = self._fragments[call.index]
        fixed = [name in self._graph.parameter_views for name in call.inputs]
        if fragment and RECURRENT.isdisjoint(fragment.op_types) and (mode or jitter):
            with suppress(NotEvaluable):
                return run_products(fragment, inputs, fixed, mode, jitter.of_product if jitter else None)
        results = self._plain(call, round_matrices(inputs, fixed, mode) if mode else inputs)
        if mode and jitter and fragment and not RECURRENT.isdisjoint(fragment.op_types):
            # The hidden state is rounded at every step, out of reach, so that part counts as noise.
            return tuple(jitter.of_call(x, unit_roundoff(mode.format) * rms(x) / 4) for x in results)
        return results

    def _is_product(self, call: Call) -> bool:
        if not any(self._side.capture.values[name].dtype == "float32" for name in call.outputs):
            return False
        if fragment := self._fragments[call.index]:
            return not (PRODUCTS | RECURRENT).isdisjoint(fragment.op_types)
        return label(call.place.op) in _OPAQUE_PRODUCTS

    def _calibrate(self, call: Call) -> None:
        """Choose how to run the call, and measure how far its two honest kernels are apart."""
        tensors, result = self._side.capture.tensors, self._side.audits[call.index].result
        self._fragments[call.index] = None
        if fragment := self._side.runtime_fragment(call):
            with suppress(NotEvaluable), np.errstate(all="ignore"):
                ours = run_fragment(fragment, [tensors[name] for name in call.inputs])
                self._fragments[call.index] = fragment
                if result == "clean":
                    pairs = zip(ours, (tensors[name] for name in call.outputs), strict=True)
                    self._measured[call.index] = [rms(a - b) if is_float(a.dtype) else 0.0 for a, b in pairs]
