"""Find the differences that this input hides: behind a zero gain, a dead activation, an argmax or a threshold."""

import zlib
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace

from onnxdiff.core.arrays import bytes_of, is_float
from onnxdiff.core.layout import Layout
from onnxdiff.core.operations import family, label
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.blame import align_calls
from onnxdiff.judge.fresh_inputs import FreshInputs, is_constant, is_mask
from onnxdiff.judge.jumps import at_jump
from onnxdiff.judge.model_pair import ModelPair, Setup
from onnxdiff.judge.operands import has_other_sources

_JUMPS = {
    "ArgMax",
    "ArgMin",
    "Ceil",
    "Floor",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
    "Round",
    "Sign",
    "TopK",
}


class HiddenDifferences:
    def __init__(self, models: ModelPair, fresh: FreshInputs) -> None:
        self._models, self._fresh = models, fresh
        self._cleared: set[Hashable] = set()

    def showing(self, region: Region) -> tuple[Region, Setup] | None:
        """For a region that agrees on this input: it or its first part, and a setup on which that differs."""
        # Repeated blocks are tried once.
        if not self._may_hide(region) or (key := self._spelling(region)) in self._cleared:
            return None
        models, setups = self._models, self._fresh.setups
        with suppress(NotEvaluable):
            for setup in setups:
                if not models.compare(region, setup).agrees:
                    return region, setup
            if isinstance(found := at_jump(models, [region.index], self._fresh), Setup):
                return region, found
            if (part := _before_saturation(models, region)) and not models.compare(part, setups[0]).agrees:
                return part, setups[0]
        self._cleared.add(key)
        return None

    def _may_hide(self, region: Region) -> bool:
        models, aligned = self._models, align_calls(self._models, region)
        if region.is_input or any(call.random for side in SIDES for call in region.subgraph(side).calls):
            return False
        same = aligned.same_spelling and not aligned.differing and not has_other_sources(models, region)
        if same and len(aligned.call_pairs) <= 1 and not models.unequal_weights(region):
            return False
        values = [models.recorded(each, "b") for each in (region, *(models.regions[x] for x in region.sources))]
        operators = {
            op for s in SIDES for c in region.subgraph(s).calls for op in (c.fragment.op_types if c.fragment else ())
        }
        varies = any(is_float(array.dtype) for array in values[1:])
        return (
            any(key in self._fresh.weights["b"] for key in region.b.program.leaves)
            or any(is_float(array.dtype) and array.size > 1 and is_constant(array) for array in values)
            or (varies and not (is_float(values[0].dtype) and operators.isdisjoint(_JUMPS)))
        )

    def _spelling(self, region: Region) -> Hashable:
        models = self._models
        if models.unequal_weights(region) or has_other_sources(models, region):
            return region.index
        parts: list[Hashable] = []
        for side in SIDES:
            capture, program = models.sides[side].capture, region.subgraph(side).program
            keys = [*program.leaves, *(key for each in program.instructions for key in each.results)]
            parts += [
                (x.call.place.op, repr(x.call.arguments), *map(keys.index, x.operands)) for x in program.instructions
            ]
            stored = [key for key in program.leaves if isinstance(key, str) and capture.values[key].kind != "parameter"]
            parts += [zlib.crc32(bytes_of(capture.tensors[key]).data) for key in stored]
        return tuple(parts)


def _before_saturation(models: ModelPair, region: Region) -> Region | None:
    """The region up to an activation or a clip that both sides call alike, and that gives one value for all."""
    a, b = (models.sides[side].capture.tensors for side in SIDES)
    for pair in align_calls(models, region).call_pairs:
        limits = family(pair.b.place.op) == "activation" or label(pair.b.place.op) == "clip"
        if pair.differences or not limits or not len(pair.a.inputs) == len(pair.b.inputs) == 1:
            continue
        (x,), (y,), result = pair.a.inputs, pair.b.inputs, b[pair.b.outputs[0]]
        saturates = result.size == b[y].size and is_float(b[y].dtype) and is_constant(result) and not is_constant(b[y])
        if saturates and a[x].shape == b[y].shape and region.layout.keeps_order and not is_mask(b[y]):
            return replace(
                region, a=region.a.up_to(pair.a, x), b=region.b.up_to(pair.b, y), layout=Layout.flat(b[y].shape)
            )
    return None
