"""Weights that the sync could not copy, though B has some to spare. What then differs is not the layer's fault."""

import json
from collections import Counter
from collections.abc import Container, Sequence, Set
from dataclasses import dataclass, replace

from onnxdiff.core.claims import Claim, Unknown
from onnxdiff.core.graph import Graph
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding, SideName
from onnxdiff.core.result import Result
from onnxdiff.core.text import counted, listed
from onnxdiff.match.uses import Use
from onnxdiff.match.weights import WeightPair

_REASON = "its weights could not be synced"


@dataclass(frozen=True)
class Unpaired:
    name: str
    shape: tuple[int, ...]
    size: int
    places: tuple[Place, ...]
    """The calls that read it."""


def left_unpaired(graph: Graph, side: SideName, pairs: Sequence[WeightPair], settled: Container[str]) -> list[Unpaired]:
    """The learned weights that ran, and that neither the pairs nor a formula cover in full."""
    covered: Counter[str] = Counter()
    for pair in pairs:
        # Two layers that play one part with weights of two sizes do differ, as a kernel of 3 does from one of 5.
        if pair.layout or (_is_layer(pair.a) and _is_layer(pair.b)):
            covered[pair[side].piece.parameter] += pair[side].piece.size
    return [
        Unpaired(name, value.shape, value.size, tuple(call.place for call in graph.consumers[name]))
        for name, value in graph.capture.values.items()
        if value.kind == "parameter" and graph.consumers[name] and covered[name] < value.size
        if name not in settled and name not in graph.tables and name not in graph.capture.unsaved
    ]


def without_blame(result: Result, own: Sequence[Unpaired], spare: Sequence[Unpaired]) -> Result:
    """A region that differs is unknown, if it reads such weights on both sides. On one side, they are its fault."""
    # With as many numbers left on both sides, they belong together even if the regions have parted them.
    balanced = sum(each.size for each in own) == sum(each.size for each in spare)
    doubted: dict[int, tuple[list[Unpaired], list[Unpaired]]] = {}
    for index in sorted({claim.region for claim in result.claims if claim.differs and claim.region is not None}):
        region = result.regions[index]
        a = [each for each in own if not set(each.places).isdisjoint(region.a)]
        b = [each for each in spare if not set(each.places).isdisjoint(region.b)]
        if (a and b) or (balanced and (a or b)):
            doubted[index] = a or list(own), b or list(spare)
    if not doubted:
        return result
    keys, sources = ([*dict.fromkeys(x for both in doubted.values() for x in both[side])] for side in (0, 1))
    claims = [claim for claim in result.claims if claim.differs and claim.region in doubted]
    note = replace(_note(keys, sources), region=min(doubted))
    return _as_unknown(result, claims, _REASON) + Result(notes=(note,))


def without_gradients(result: Result, places: Set[Place]) -> Result:
    """A's calls at these places read weights that a rule computes, so B has no gradients to compare theirs with."""
    touched = {index for index, region in enumerate(result.regions) if not places.isdisjoint(region.a)}
    claims = [
        claim for claim in result.claims if claim.differs and claim.phase != "forward" and claim.region in touched
    ]
    return _as_unknown(result, claims, "a rule of --map computes its weights, so their gradients have no counterpart")


def _as_unknown(result: Result, claims: Sequence[Claim], reason: str) -> Result:
    changed = {claim: replace(claim, status=Unknown(reason), finding=None) for claim in claims}
    unjudged = {claim.region: reason for claim in claims if claim.region is not None}
    return replace(result, claims=tuple(changed.get(claim, claim) for claim in result.claims)) + Result(
        unjudged=unjudged
    )


def _is_layer(use: Use) -> bool:
    """Whether the call applies the parameter as it is stored, and does not just prepare it."""
    applies = use.kind in ("matrix", "scale", "shift", "mean", "variance") or "weight" in use.call.roles
    return applies and use.piece.is_whole and use.piece.parameter in use.call.inputs


def _note(keys: Sequence[Unpaired], sources: Sequence[Unpaired]) -> Finding:
    def named(weights: Sequence[Unpaired]) -> str:
        return listed([f"{each.name} {list(each.shape)}" for each in weights], 8)

    key = keys[0]
    source = next((each for each in sources if each.size % key.size == 0), sources[0])
    message = (
        f"{counted(len(keys), 'weight')} of a could not be synced: {named(keys)}. "
        f"b has these to spare: {named(sources)}. The calls that read them were not judged."
    )
    to, origin = (json.dumps(each.name, ensure_ascii=False) for each in (key, source))
    fix = (
        "Say how a's are made of b's in a file, and pass it with --map. Start from the lines `format = 1` and "
        f'`rule = [{{to = {to}, from = [{origin}], transform = "x"}}]`, and write the transform as in NumPy.'
    )
    return Finding("weights", message, key.places[0], source.places[0], fix=fix)
