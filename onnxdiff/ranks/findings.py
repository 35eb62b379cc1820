"""Put a joined run's own findings on its side, and say which ranks the comparison's findings are about."""

from dataclasses import replace

import numpy as np

from onnxdiff.core.arrays import relative_gap
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import Observable, Unknown
from onnxdiff.core.graph import calls_behind
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place, short_location
from onnxdiff.core.report import Finding, SideName, opposite
from onnxdiff.core.result import Result, doubted
from onnxdiff.core.text import listed
from onnxdiff.ranks.parts import Part, outputs_agree, ranks_of
from onnxdiff.reference import tolerances

_SHARDING = Observable("call", "how the weights are sharded")


def on_side(result: Result, side: SideName) -> Result:
    """Joining places everything on side a."""

    def moved(item: Finding) -> Finding:
        return replace(item, side=side, **{side: item.a, opposite(side): None})  # type: ignore[arg-type]

    return replace(result.reworded(moved), notes=tuple(dict.fromkeys(result.notes)))


def with_ranks(result: Result, part: Part, side: SideName, other: Capture) -> Result:
    if why := _unsure(result, part, side, other):
        claims = tuple(replace(claim, status=Unknown(why)) if claim.differs else claim for claim in result.claims)
        note = Finding("unexplained", f"The differences may come from how the ranks were joined: {why}.")
        return replace(result, claims=claims) + doubted(_SHARDING, note)
    if len(part.ranks) == 1:
        return result

    def explained(finding: Finding) -> Finding:
        own = getattr(finding, side)
        places = [own, *(() if finding.region is None else getattr(result.regions[finding.region], side))]
        suspects = [part.suspects[place] for place in places if place in part.suspects]
        defines = (finding.cause, finding.phase) == ("definition", "forward")
        if suspects and defines:
            place, message, fix = {side: suspects[0].a}, suspects[0].message, suspects[0].fix
            return replace(finding, message=message, fix=fix, verified=False, side=side, kind=None, **place)  # type: ignore[arg-type]
        if defines and (lone := [place for place in places if place in part.lone]):
            ranks, call = ranks_of([replace(part, ranks=part.lone[lone[0]])]), short_name(lone[0].op)
            message = f"{finding.message} On side {side}, {call} runs only on {ranks}."
            return replace(finding, message=message, **{side: lone[0]})
        held = _ranks_at(part, own, other) if finding.phase == "forward" else part.ranks
        return replace(
            finding, message=f"{finding.message} On side {side} this concerns {ranks_of([replace(part, ranks=held)])}."
        )

    return result.reworded(explained)


def _unsure(result: Result, part: Part, side: SideName, other: Capture) -> str | None:
    if part.guessed:
        return f"the graph does not tell in which order the pieces of {part.guessed[0]} lie"
    own, lone = part.capture, [x for x in result.coverage.unpaired_parameters.get(side, ()) if x in part.shards]
    if not outputs_agree(own, other):
        return None
    if part.lost:
        return f"the outputs agree, and the sharded axis is lost at {short_location(part.lost[0])}"
    return f"the outputs agree, and the other model has nothing like the joined {listed(lone, 3)}" if lone else None


def _ranks_at(part: Part, place: Place | None, other: Capture) -> tuple[int, ...]:
    """Those whose piece of this call's weights or results differs from the nearest value of the other run."""
    own, ranks = part.capture, part.ranks
    for call in [each for each in own.calls if each.place == place][:1]:
        weights = [x for each in (*calls_behind(own, call.inputs)[-2:], call) for x in each.inputs]
        for name in (*(x for x in weights if own.values[x].kind == "parameter"), *call.outputs):
            if name not in part.shards:
                continue
            (joined, holders), array = part.shards[name], own.tensors[name]
            axis = getattr(joined.placement, "axis", 0)
            alike = (other.tensors[x] for x, y in other.values.items() if y.size == array.size)
            for theirs in (each for x in alike for each in (x, x.T) if each.shape == array.shape):
                odd = [
                    rank
                    for index, at in joined.positions.items()
                    if relative_gap(np.take(array, at, axis), np.take(theirs, at, axis)) > tolerances.VISIBLE
                    for rank in holders[index]
                ]
                ranks = tuple(set(odd)) if 0 < len(set(odd)) < len(ranks) else ranks
    return ranks
