"""`--exact`: notes on the calls that agree to rounding, but not bit for bit, on equal inputs."""

from collections import defaultdict
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from onnxdiff.core.arrays import gap, is_float
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding
from onnxdiff.core.text import counted, sentence
from onnxdiff.diagnose.definitions import call_names
from onnxdiff.verify.alignment import align_calls, place_of
from onnxdiff.verify.experiment import Experiment, Failed, attempt
from onnxdiff.verify.forward import Forward


def exact_notes(forward: Forward) -> Iterator[Finding]:
    """One for each kind of call, and one that sums up."""
    kinds: dict[tuple[str, ...], list[tuple[Region, np.ndarray]]] = defaultdict(list)
    models, skipped = forward.models, 0
    for region in models.regions:
        if forward.known.agreeing.get(region.index) and any(models.computing(region, side) for side in SIDES):
            if isinstance(ulps := attempt(_ulps, forward.fresh.plain, region), Failed):
                skipped += 1
                continue
            kinds[tuple(call_names(models.computing(region, side)) or "no call" for side in SIDES)].append(
                (region, _summary(ulps))
            )
    for (a, b), found in kinds.items():
        if differing := [(region, sizes) for region, sizes in found if sizes[0]]:
            worst, (largest, median, share) = max(differing, key=lambda entry: entry[1][0])
            message = (
                f"{models.name('a')}'s {a} and {models.name('b')}'s {b} give other bits on equal inputs, in "
                f"{len(differing)} of {counted(len(found), 'place')}. In the worst, {share:.1%} of the elements "
                f"differ, by a median of {median:,.0f} and up to {largest:,.0f} ULPs."
            )
            at_a, at_b = map(place_of, align_calls(models, worst).suspects())
            yield Finding("rounding", sentence(message), at_a, at_b, region=worst.index)
    same = [not sizes[0] for found in kinds.values() for _, sizes in found]
    more = f" {skipped} more could not be replayed." if skipped else ""
    yield Finding("rounding", f"On equal inputs, {sum(same)} of {len(same)} agreeing regions give the same bits.{more}")


def _ulps(plain: Experiment, region: Region) -> np.ndarray:
    """Each element's gap, in steps of the coarser side's dtype at that element's size."""
    a, b = (plain.by("bare").result(region, side).value for side in SIDES)
    b = region.layout.to_a(b)
    formats = [ml_dtypes.finfo(dtype) for side in SIDES if is_float(dtype := plain.models.recorded(region, side).dtype)]
    if not formats:
        return gap(a, b)
    coarser = min(formats, key=lambda each: each.nmant)
    size = np.nan_to_num(np.maximum(np.minimum(np.abs(a), np.abs(b)), float(coarser.tiny)), nan=1.0)
    return gap(a, b) / np.ldexp(1.0, np.frexp(size)[1] - 1 - coarser.nmant)


def _summary(ulps: np.ndarray) -> np.ndarray:
    """The largest gap, the median of those that are not zero, and their share."""
    apart = ulps[ulps > 0]
    return np.array([apart.max(), np.median(apart), apart.size / ulps.size]) if apart.size else np.zeros(3)
