"""Count what a comparison judged, and what it could not pair."""

from collections.abc import Container, Iterator

from onnxdiff.core.report import SIDES, Coverage, Finding, SideName
from onnxdiff.verify.forward import Forward
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.selection import Selection


def coverage_of(forward: Forward, selection: Selection, *, synced: bool) -> Coverage:
    models = forward.models
    unwanted = sum(not (x.a and x.b) and selection.leaves_out_output(x.path) for x in models.outputs)
    calls = {side: len(models.sides[side].capture.calls) for side in SIDES}
    raised = models.sides["a"].capture.failure is not None
    idle = {side: _idle(models, side) if synced and not raised else () for side in SIDES}
    return Coverage(
        regions=unwanted,
        ignored=unwanted,
        calls=calls,
        opaque_calls={side: _opaque(models, side, forward.known.ignored if selection.only else ()) for side in SIDES},
        unused_calls={side: calls[side] - len(models.graphs[side].calls) for side in SIDES},
        unpaired_parameters={side: _unpaired(models, side) + idle[side] for side in SIDES},
        idle_parameters=idle,
        raised=raised,
    )


def _opaque(models: ModelPair, side: SideName, left_out: Container[int]) -> int:
    calls = {x.index: x for r in models.regions if r.index not in left_out for x in r.subgraph(side).calls}
    return sum(not models.sides[side].trusts(x) for x in (calls.values() if left_out else models.graphs[side].calls))


def _unpaired(models: ModelPair, side: SideName) -> tuple[str, ...]:
    """Where A raised, the weights past the regions have had no chance of a partner."""
    graph = models.graphs[side]
    calls = graph.calls
    if models.sides["a"].capture.failure:
        calls = tuple(call for region in models.regions for call in region.subgraph(side).calls)
    read = {name for call in calls for name in call.inputs}
    # A buffer that no checkpoint holds needs no partner.
    return tuple(name for name in _lone(models, side) if name in read and name not in graph.capture.unsaved)


def _idle(models: ModelPair, side: SideName) -> tuple[str, ...]:
    graph = models.graphs[side]
    return tuple(x for x in _lone(models, side) if not graph.consumers[x] and graph.capture.values[x].requires_grad)


def _lone(models: ModelPair, side: SideName) -> Iterator[str]:
    for name, value in models.graphs[side].capture.values.items():
        if value.kind == "parameter" and name not in models.paired[side] and not name.endswith("num_batches_tracked"):
            yield name


def crossed_names(models: ModelPair) -> Iterator[Finding]:
    """Syncing follows the structure, so it also mends two layers that the port uses in each other's place."""
    pairs = {(pair.a.piece.parameter, pair.b.piece.parameter): pair for pair in models.weights if pair.a.mixes_features}
    for (a, b), pair in pairs.items():
        if a < b and (b, a) in pairs:
            yield Finding(
                "definition",
                f"{a} and {b} play each other's part in the two models, so each was synced from the other's name. "
                "A checkpoint that is converted by name would not match.",
                pair.a.call.place,
                pair.b.call.place,
                fix="Use the two layers in the same places on both sides.",
                kind="crossed names",
            )
