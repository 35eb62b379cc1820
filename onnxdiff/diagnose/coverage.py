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
    return Coverage(
        regions=unwanted,
        ignored=unwanted,
        calls=calls,
        opaque_calls={side: _opaque(models, side, forward.known.ignored if selection.only else ()) for side in SIDES},
        unused_calls={side: calls[side] - len(models.graphs[side].calls) for side in SIDES},
        unpaired_parameters={side: _unpaired(models, side, used_only=not synced) for side in SIDES},
    )


def _opaque(models: ModelPair, side: SideName, left_out: Container[int]) -> int:
    calls = {x.index: x for r in models.regions if r.index not in left_out for x in r.subgraph(side).calls}
    return sum(not models.sides[side].trusts(x) for x in (calls.values() if left_out else models.graphs[side].calls))


def _unpaired(models: ModelPair, side: SideName, *, used_only: bool) -> tuple[str, ...]:
    graph, paired = models.graphs[side], models.paired[side]
    return tuple(
        name
        for name, value in graph.capture.values.items()
        if value.kind == "parameter" and name not in paired and not name.endswith("num_batches_tracked")
        if graph.consumers[name] or (value.requires_grad and not used_only)
    )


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
