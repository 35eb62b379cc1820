"""Find definitions that agree on this input, and differ in an argument, or on wider or narrower values."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import not_

import numpy as np

from onnxdiff.core.arguments import SIZES
from onnxdiff.core.claims import Agrees, Claim
from onnxdiff.core.draws import is_mask, seeded
from onnxdiff.core.place import Place
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES
from onnxdiff.verify.alignment import AlignedCalls, align_calls
from onnxdiff.verify.changes import OtherValues
from onnxdiff.verify.experiment import Experiment, Failed, attempt
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.region_claims import RegionStatus
from onnxdiff.verify.settled import Recall
from onnxdiff.verify.witnesses import RegionWitness

_SPECIAL_IDS = ("padding_idx", "ignore_index")
_SCALES = (1.0, 30.0, 1e-3)


@dataclass(frozen=True, eq=False)
class Latent(RegionWitness):
    scale: float | None
    """Of the values that show it. None where only the arguments tell of it."""


def verify_latent(plain: Experiment, agreeing: Sequence[Region], recall: Recall) -> Iterator[RegionStatus]:
    """Try the regions that the sides spell differently. Repeated blocks and steps are tried once."""

    def differs(region: Region, scale: float) -> bool:
        return recall(region, scale, partial(_differs, plain, region, scale), not_)

    scales: dict[Hashable, float | None] = {}
    for region in agreeing:
        aligned = align_calls(plain.models, region)
        if (aligned.only_moves and not _plainly_differ(aligned)) or (aligned.same_spelling and not aligned.differing):
            continue
        if (key := _spelling(plain.models, aligned)) not in scales:
            scales[key] = next((scale for scale in _SCALES if attempt(differs, region, scale)), None)
        if scales[key] or _plainly_differ(aligned):
            yield region.index, Agrees("this input does not show it", Latent(plain, region, scales[key]))


def _spelling(models: ModelPair, aligned: AlignedCalls) -> Hashable:
    """Equal for the steps of a decoder too, though each makes its mask by more calls, of other sizes."""
    computing, of_tables = [], set()
    for side in SIDES:
        for call in aligned.calls(side):
            if models.graphs[side].tables.issuperset(call.outputs) and not aligned.differing:
                of_tables.add((side, call.place.op, repr([x for x in call.arguments.items() if x[0] not in SIZES])))
            else:
                computing.append((call.place.op, repr(call.arguments)))
    return tuple(computing), frozenset(of_tables)


def latent_places(claims: Iterable[Claim]) -> set[Place]:
    """The calls of the regions that agree, and differ on values of their own that are not tiny."""
    witnesses = (claim.status.witness for claim in claims)
    regions = (each.region for each in witnesses if isinstance(each, Latent) and (each.scale or 0) >= 1)
    return {call.place for region in regions for side in SIDES for call in region.subgraph(side).calls}


def _differs(plain: Experiment, region: Region, scale: float) -> bool:
    models, values, drawn = plain.models, dict[int, np.ndarray](), dict[str, np.ndarray]()
    for source in region.sources:
        name, array = models.regions[source].b.output, models.recorded(models.regions[source], "b")
        if array.dtype.kind == "f" and not is_mask(array) and name not in models.graphs["b"].tables:
            normal = (scale * seeded(len(drawn), array.shape)).astype(array.dtype)
            # What a ReLU gave can never be negative, on any input.
            values[source] = drawn.setdefault(name, np.abs(normal) if array.min() == 0 < array.max() else normal)
    # A value that only one side reads is tied to those that the other reads, and cannot be drawn apart from them.
    if any(drawn.keys() - {models.regions[x].b.output for x in region.subgraph(side).feeds.values()} for side in SIDES):
        return False
    experiment = plain.changed(OtherValues(values))
    if not values or experiment.compare(region).agrees:
        return False
    checked = attempt(experiment.by("checked").compare, region)
    return isinstance(checked, Failed) or not checked.agrees  # For a capture, the fragments are all there is.


def _plainly_differ(aligned: AlignedCalls) -> bool:
    """One operation has another number or flag on each side. An axis or a shape may be spelt in many ways."""
    return (
        any(
            each.meaning in _SPECIAL_IDS
            or (type(each.a.value) is type(each.b.value) and isinstance(each.a.value, bool | float))
            for pair in aligned.differing
            if not (pair.a.follows_readout or pair.b.follows_readout)
            for each in pair.differences
        )
        and aligned.same_spelling
    )
