"""Find the differences that this input hides: behind a zero gain, a dead activation, an argmax or a threshold."""

import zlib
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from operator import not_

from onnxdiff.core.arrays import bytes_of, is_constant, is_float
from onnxdiff.core.claims import Unknown
from onnxdiff.core.draws import FILL, is_mask
from onnxdiff.core.layout import Layout
from onnxdiff.core.operations import family, label
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES
from onnxdiff.verify.alignment import align_calls
from onnxdiff.verify.cancellation import CancellationSearch
from onnxdiff.verify.differences import confirmed
from onnxdiff.verify.experiment import Experiment, Failed, attempt
from onnxdiff.verify.fresh_values import FreshExperiments
from onnxdiff.verify.jumps import at_jump
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.region_claims import RegionClaims, RegionStatus
from onnxdiff.verify.settled import Recall

_CHOICES = ("argmax", "argmin", "topk", "argsort")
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


def verify_hidden(fresh: FreshExperiments, known: RegionClaims, recall: Recall) -> Iterator[RegionStatus]:
    """Further claims for the regions that agree on the recorded input."""
    models, search = fresh.models, CancellationSearch(fresh, known.agreeing)
    settled, cleared = {*known.faults, *known.in_groups}, set[Hashable]()
    for region in models.regions:
        if not known.agreeing.get(region.index) or region.index in settled or not may_hide(fresh, region):
            continue
        if any(models.expert_calls(region, side) for side in SIDES):
            continue  # A loop over experts holds only for the routing that it was recorded with.
        if (key := _spelling(models, region)) in cleared:  # Repeated blocks are tried once.
            continue
        found = attempt(recall, region, "on fresh values", partial(_showing, fresh, region), not_)
        if isinstance(found, Failed):
            yield region.index, Unknown(f"this input could hide a difference here, and on others: {found.reason}")
        elif found is None:
            cleared.add(key)
        elif found[1] is region and (group := search.claims(*found)):
            settled |= group.keys()
            yield from group.items()
        else:
            yield region.index, confirmed(*found, hidden=True)


def _showing(fresh: FreshExperiments, region: Region) -> tuple[Experiment, Region] | None:
    """An experiment in which the region differs, or its first part does."""
    for experiment in fresh.experiments:
        if not experiment.compare(region).agrees:
            return experiment, region
    if isinstance(found := at_jump(fresh, [region.index]), Experiment):
        return found, region
    if (part := _before_saturation(fresh.models, region)) and not fresh.experiments[0].compare(part).agrees:
        return fresh.experiments[0], part
    if (part := _before_choice(fresh.models, region)) and _differs_in_fixed_places(fresh, part):
        return fresh.experiments[0], part
    return None


def _before_choice(models: ModelPair, region: Region) -> Region | None:
    """The region up to an argmax or the like that both sides call."""
    for pair in align_calls(models, region).call_pairs:
        if label(pair.a.place.op) == label(pair.b.place.op) and label(pair.b.place.op) in _CHOICES:
            x, y = pair.a.inputs[0], pair.b.inputs[0]
            if (shape := models.graphs["b"].shape(y)) == models.graphs["a"].shape(x):
                return replace(
                    region, a=region.a.up_to(pair.a, x), b=region.b.up_to(pair.b, y), layout=Layout.flat(shape)
                )
    return None


def _differs_in_fixed_places(fresh: FreshExperiments, part: Region) -> bool:
    """A choice cancels a function of all the scores, such as a softmax. It cannot cancel a change to some classes."""
    masks = []
    for experiment in (fresh.plain, *fresh.experiments):
        if (found := experiment.compare(part).deviation) is None:
            return False
        masks.append(found.outside_above(FILL))
    return bool(masks[0].any() and not masks[0].all() and all((mask == masks[0]).all() for mask in masks))


def may_hide(fresh: FreshExperiments, region: Region) -> bool:
    """Whether the sides spell it differently, and it has a constant weight, a constant value or a step."""
    models, aligned = fresh.models, align_calls(fresh.models, region)
    if region.is_input or region.is_random:
        return False
    same = aligned.same_spelling and not aligned.differing and not models.has_other_sources(region)
    if same and len(aligned.call_pairs) <= 1 and not models.unequal_weights(region):
        return False
    values = [models.recorded(each, "b") for each in (region, *(models.regions[x] for x in region.sources))]
    operators = {
        op for s in SIDES for c in region.subgraph(s).calls for op in (c.fragment.op_types if c.fragment else ())
    }
    varies = any(is_float(array.dtype) for array in values[1:])
    return (
        any(key in fresh.weights["b"] for key in region.b.program.leaves)
        or any(is_float(array.dtype) and array.size > 1 and is_constant(array) for array in values)
        or (varies and not (is_float(values[0].dtype) and operators.isdisjoint(_JUMPS)))
    )


def _spelling(models: ModelPair, region: Region) -> Hashable:
    if models.unequal_weights(region) or models.has_other_sources(region):
        return region.index
    parts: list[Hashable] = []
    for side in SIDES:
        capture, program = models.sides[side].capture, region.subgraph(side).program
        keys = [*program.leaves, *(key for each in program.instructions for key in each.results)]
        parts += [(x.call.place.op, repr(x.call.arguments), *map(keys.index, x.operands)) for x in program.instructions]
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
