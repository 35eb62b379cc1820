"""The numbers that a port is signed off on: how far the two recorded runs are apart, by output and by layer."""

import re

import numpy as np

from onnxdiff.core.arrays import blocks, gap, is_float, real
from onnxdiff.core.mode import OPERAND, READ, output_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Gap
from onnxdiff.core.result import Result
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.padding import Padding
from onnxdiff.verify.trials.running import Trials

_BLOCK = re.compile(r"(.*?\.)??\d+(?=\.|$)")


def measured_gaps(models: ModelPair, where: Padding | None, trials: Trials | None = None) -> Result:
    if trials and trials.is_random and trials.comparable and trials.given:
        # The recorded runs drew other numbers, so their gap means nothing.
        a, b = (trials.given.outputs[side] for side in SIDES)
        gaps = (gap_between(output_name(each.a), a[each.a], b[each.b], choices=True) for each in trials.paths)
        return Result(output_gaps=tuple(gaps))

    def counted(end: Region) -> tuple[np.ndarray, np.ndarray]:
        a, b = models.recorded(end, "a"), models.recorded(end, "b")
        if a.shape != end.layout.shape:
            return a, b
        b = end.layout.to_a(b)
        if where is None or not where.readings(a.shape):
            return a, b
        kept = where.kept if a.ndim == 3 and a.shape[:2] == where.kept.shape else where.counted(a.shape)
        return a[kept], b[kept]

    ends = [(x.path, end) for x, end in models.ends() if not x.path.startswith((READ, OPERAND))]
    paired = [(output_name(path), *counted(end)) for path, end in ends]
    layers = [gap_between(name, *counted(region)) for name, region in _last_regions(models).items()]
    return Result(output_gaps=tuple(gap_between(*each, choices=True) for each in paired), layer_gaps=tuple(layers))


def _last_regions(models: ModelPair) -> dict[str, Region]:
    """For each layer of A. One in a list, such as `layers.3`, stands for all that is inside it."""
    ends = [
        (call, region)
        for region in models.regions
        if (call := models.graphs["a"].producer.get(region.a.output)) and call.place.module
        if is_float((array := models.recorded(region, "a")).dtype) and array.shape == region.layout.shape
    ]
    return {
        block[0] if (block := _BLOCK.match(call.place.module)) else call.place.module: region
        for call, region in sorted(ends, key=lambda end: end[0].index)
    }


def gap_between(name: str, a: np.ndarray, b: np.ndarray, *, choices: bool = False) -> Gap:
    """With `choices`, it also counts the classes or the integers that agree."""
    if a.shape != b.shape:
        return Gap(name)
    floats = is_float(a.dtype) or is_float(b.dtype) or "c" in (a.dtype.kind, b.dtype.kind)
    largest = total = scale = 0.0
    for x, y in blocks(a, b):
        distance, sizes = gap(real(x), real(y)) if floats else gap(x, y), np.abs(real(y))
        largest, total = max(largest, float(distance.max())), total + float(distance.sum())
        scale = max(scale, float(sizes.max(where=np.isfinite(sizes), initial=0)))
    sizes_found = largest, total / max(a.size, 1), scale
    if choices and not floats:
        return Gap(name, *sizes_found, "elements", int((a == b).sum()), a.size)
    # Scores are [batch, classes] or [batch, tokens, classes]. In an image or a cache the last axis holds no classes.
    if choices and a.ndim in (2, 3) and a.shape[-1] > 1 and is_float(a.dtype) and is_float(b.dtype):
        same = a.argmax(-1) == b.argmax(-1)
        return Gap(name, *sizes_found, "argmax", int(same.sum()), same.size)
    return Gap(name, *sizes_found)
