"""Compare two logs of values. With no graph, a gap can be measured but not attributed."""

from pathlib import Path

import numpy as np

from onnxdiff.core.arrays import gap, is_float, real
from onnxdiff.core.claims import Observable
from onnxdiff.core.place import Place
from onnxdiff.core.report import SIDES, Finding, RegionResult, SideSummary
from onnxdiff.core.result import Result, doubted, observed
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.reference.formats import unit_roundoff
from onnxdiff.reference.sampling import typical_size
from onnxdiff.storage.logs import read_recorded

_UNDECIDED = "magnified rounding, reduced precision and a fault can all give a gap of this size"
_ADVICE = Finding(
    "unexplained",
    "A log holds values and no calls, so it cannot show where a gap is born or whose fault it is.",
    fix="Record each side with `onnxdiff capture` or onnxdiff.record and compare the captures: "
    "they name the call, its line and the cause, and tell rounding from a fault.",
)


def compare_logs(path_a: str | Path, path_b: str | Path) -> Result:
    """`match` only where every key agrees to a few roundings. A gap too small to prove a fault is `inconclusive`."""
    a, b = read_recorded(Path(path_a)), read_recorded(Path(path_b))
    result = Result()
    for key in {**a, **b}:
        places = [(Place(key, "log", None, None),) if key in log else () for log in (a, b)]
        excess, drift, message, is_fault = _compare_key(key, a.get(key), b.get(key))
        place_a, place_b = (next(iter(found), None) for found in places)
        entry, finding = Observable("output", key), Finding("unexplained", message, place_a, place_b, region=0)
        region = RegionResult(places[0], places[1], "rounding", excess, drift)
        if is_fault:
            result += Result(regions=(region,)) + observed(entry, [finding])
        elif excess is not None and excess <= 1:
            result += Result(regions=(region,)) + observed(entry)
        else:
            result += Result(regions=(region,)) + doubted(entry, finding) + Result(unjudged={0: _UNDECIDED})
    environment = {"framework": "log", "version": "", "device": ""}
    sides = {side: SideSummary(str(path), environment) for side, path in zip(SIDES, (path_a, path_b), strict=True)}
    return result + Result(notes=(_ADVICE,), sides=sides)


def _compare_key(key: str, a: np.ndarray | None, b: np.ndarray | None) -> tuple[float | None, float | None, str, bool]:
    """The excess, the drift, a sentence, and whether it is a finding."""
    if a is None or b is None:
        return None, None, f"Only side {'b' if a is None else 'a'} logs {key}.", True
    if a.shape != b.shape and not a.size == b.size == 1:
        return None, None, f"{key} has the shape {list(a.shape)} in a and {list(b.shape)} in b.", True
    wide = np.complex128 if "c" in a.dtype.kind + b.dtype.kind else np.float64
    distance = gap(a.ravel(), b.ravel()) if a.dtype == b.dtype and a.dtype.kind in "iu" else None
    distance = gap(a.ravel().astype(wide), b.ravel().astype(wide)) if distance is None else distance
    if not distance.any():
        return 0.0, 0.0, "", False
    if np.isinf(distance).any():
        count = np.count_nonzero(np.isinf(distance))
        return np.inf, np.inf, f"{count} of {a.size} elements of {key} are NaN or Inf on one side only.", True
    x, y = real(a).ravel(), real(b).ravel()
    # Each element counts against its own size or the typical one, so that a few huge values hide nothing.
    sizes = np.fmax(np.fmax(np.abs(x), np.abs(y)), max(typical_size(x), typical_size(y)))
    worst = float((distance[distance > 0] / sizes[distance > 0]).max())
    # A float64 in a log is as a rule a Python float that a float32 model computed.
    units = [unit_roundoff(v.dtype.name if v.itemsize == 2 else "float32") for v in (a, b) if is_float(v.dtype)]
    excess = worst / (tolerances.LOGGED * min(max(units), 2.0**-14)) if units else np.inf
    overall = deviation(exact(x), exact(y)).relative
    message = f"{key} differs by up to {worst:.2g} of its scale ({distance.max():.3g}), and by {overall:.2g} in RMS."
    return excess, worst, message, overall > tolerances.BEYOND_PRECISION
