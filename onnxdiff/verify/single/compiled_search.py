"""Hold a compiled layer against the eager one, and find the smallest layers that differ. Runs where the model lives."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from onnxdiff.core.arrays import gap, is_float
from onnxdiff.core.converter import Compiler
from onnxdiff.core.mode import LABEL
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.deviation import Deviation, deviation
from onnxdiff.reference.opaque import estimated_bound
from onnxdiff.sides.local import LocalSide
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.single.compiled_runs import LayerCall, LayerRuns, Noise, Outputs

# Each noise with both signs, so that a value near a tie or a step crosses it in one of the two runs.
_NOISES = tuple(Noise(seed, sign) for seed in range(3) for sign in (1, -1))
_MOST_VISITS = 3  # of one layer in a loop, since each costs a compilation


@dataclass(frozen=True)
class LayerResult:
    path: str
    layer: str
    """The class's name."""
    result: Literal["agrees", "differs", "unclear", "failed"]
    """`unclear`: it ran, but rounding or random draws could hide or explain anything. `failed`: it did not run."""
    excess: float | None = None
    detail: str = ""
    inner: tuple["LayerResult", ...] = ()
    """Of its own layers, each compiled alone."""


def judge_compiled_model(backend: str | None, side: LocalSide) -> tuple[str, str | None, LayerResult]:
    """The compiler's name and caveat, and the result for the untouched model."""
    with _layer_runs(backend, side) as (runs, compiler):
        return compiler.name, compiler.caveat, _rule(runs, compiler, runs.whole)


def judge_compiled_layers(backend: str | None, side: LocalSide) -> tuple[LayerResult, ...]:
    with _layer_runs(backend, side) as (runs, compiler):
        return tuple(_inside(runs, compiler, runs.whole))


@contextmanager
def _layer_runs(backend: str | None, side: LocalSide) -> Iterator[tuple[LayerRuns, Compiler]]:
    converter, inputs = side.converter, side.native_inputs()
    if side.has_call_model:
        raise NotEvaluable("a compiler takes the model's forward, and this model is run through call_model")
    compiler = converter.compiler(backend)
    kwargs = {name: value for name, value in inputs.kwargs.items() if name != LABEL}
    with tempfile.TemporaryDirectory(prefix="onnxdiff-", ignore_cleanup_errors=True) as scratch:
        yield LayerRuns(converter, side.model, inputs.args, kwargs, Path(scratch)), compiler


def _inside(runs: LayerRuns, compiler: Compiler, outer: LayerCall) -> Iterator[LayerResult]:
    visits: Counter[str] = Counter()
    differing: set[str] = set()
    for visit in runs.inner(outer):
        visits[visit.path] += 1
        if visits[visit.path] > _MOST_VISITS or visit.path in differing:
            continue
        judged = _rule(runs, compiler, visit)
        if judged.result == "differs":
            differing.add(visit.path)
        if judged.result in ("differs", "unclear"):
            judged = replace(judged, inner=tuple(_inside(runs, compiler, visit)))
        yield judged


def _rule(runs: LayerRuns, compiler: Compiler, visit: LayerCall) -> LayerResult:
    judged = LayerResult(visit.path, type(visit.layer).__name__, "agrees", 0.0)
    ran = attempt(lambda: (runs.eager(visit), runs.compiled(visit, compiler)))
    if isinstance(ran, Failed):
        return replace(judged, result="failed", excess=None, detail=f"compiling it fails ({ran.reason})")
    eager, compiled = ran
    if not eager:
        return replace(judged, result="unclear", excess=None, detail="it returns no tensor")
    if _shapes(eager) != _shapes(compiled):
        judged = replace(judged, result="differs", excess=np.inf, detail=_other_shapes(compiled, eager))
    else:
        judged = _by_values(judged, runs, visit, compiled, eager)
    if judged.result == "differs" and runs.draws(visit):
        return replace(judged, result="unclear", excess=None, detail="compiled code draws other random numbers")
    return judged


def _by_values(
    judged: LayerResult, runs: LayerRuns, visit: LayerCall, compiled: Outputs, eager: Outputs
) -> LayerResult:
    bounds = {path: estimated_bound(array) for path, array in eager.items()}
    apart = _deviations(compiled, eager, bounds)
    if not all(each.agrees for each in apart.values()):
        if (spread := _spread(runs, visit, eager)) is None:
            return replace(
                judged, result="unclear", excess=None, detail="rounding alone changes the path that it takes"
            )
        bounds = {path: bounds[path] + tolerances.RESPONSE * spread[path] for path in eager}
        apart = _deviations(compiled, eager, bounds)
    path, worst = max(apart.items(), key=lambda entry: entry[1].excess)
    if not worst.agrees:
        which = f"Output {path}: " if len(apart) > 1 else ""
        times = f" That is up to {worst.excess:,.1f} times what rounding explains." if worst.excess < 1e6 else ""
        return replace(judged, result="differs", excess=worst.excess, detail=which + worst.describe() + times)
    if any(each.excess and each.vacuous > tolerances.MOSTLY for each in apart.values()):
        return replace(judged, result="unclear", excess=None, detail="rounding alone could change its result entirely")
    return replace(judged, excess=worst.excess)


def _deviations(compiled: Outputs, eager: Outputs, bounds: Outputs) -> dict[str, Deviation]:
    return {path: deviation(exact(compiled[path]), Bounded(eager[path], bounds[path])) for path in eager}


def _spread(runs: LayerRuns, visit: LayerCall, eager: Outputs) -> Outputs | None:
    """How far noise of the size of rounding moves each element. None if no such run gives comparable outputs."""
    spread: dict[str, np.ndarray] = {}
    for noise in _NOISES:
        if (shaken := attempt(runs.eager, visit, noise)) and _shapes(shaken) == _shapes(eager):
            for path, array in eager.items():
                moved = gap(exact(shaken[path]).value, exact(array).value)
                spread[path] = np.maximum(spread.get(path, 0.0), moved)
    return {path: _with_floor(moved, eager[path]) for path, moved in spread.items()} or None


def _with_floor(spread: np.ndarray, output: np.ndarray) -> np.ndarray:
    """A few runs can all leave one element nearly alone, so none counts as calmer than the usual one that moves."""
    moving = spread[np.isfinite(spread) & (spread > 0)]
    if not is_float(output.dtype) or moving.size < tolerances.FLAT_SHARE * spread.size or not moving.size:
        return spread
    return np.maximum(spread, np.median(moving))


def _shapes(outputs: Outputs) -> dict[str, tuple[int, ...]]:
    return {path: array.shape for path, array in outputs.items()}


def _other_shapes(compiled: Outputs, eager: Outputs) -> str:
    found, wanted = ([list(shape) for shape in _shapes(each).values()] for each in (compiled, eager))
    return f"Compiled, its outputs have the shapes {found}, and eagerly {wanted}."
