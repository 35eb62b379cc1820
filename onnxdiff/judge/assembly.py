"""Gather a judgement and what it did not cover into a `Report`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxdiff.commands.acceptance.waiving import DOUBT
from onnxdiff.core.report import Coverage, Finding, Report, SideName, SideSummary
from onnxdiff.judge.forward import Judgement
from onnxdiff.judge.model_pair import SIDES, ModelPair, opposite
from onnxdiff.judge.selection import Selection
from onnxdiff.match.outputs import OutputPair, output_name

_MOST_NAMES = 4


def assemble(
    models: ModelPair,
    judgement: Judgement,
    outputs: Sequence[OutputPair],
    names: tuple[str, str],
    selection: Selection,
    *,
    synced: bool,
) -> Report:
    # The models' inputs are regions to the matcher, but nothing a user would count.
    shown = [
        region.index for region in models.regions if not region.is_input or region.index in judgement.states.faults
    ]
    position = {index: place for place, index in enumerate(shown)}
    regions = tuple(judgement.regions[index] for index in shown)
    lone = [pair for pair in outputs if pair.a is None or pair.b is None]
    unwanted = [pair for pair in lone if selection.leaves_out_output(pair.path)]
    findings = [*judgement.findings, *_lone_outputs(models, [pair for pair in lone if pair not in unwanted])]
    results = [region.result for region in regions]
    coverage = Coverage(
        regions=len(regions) + len(unwanted),
        judged=len(regions) - results.count("not judged") - results.count("ignored"),
        not_judged=results.count("not judged"),
        ignored=results.count("ignored") + len(unwanted),
        calls={side: len(models.sides[side].capture.calls) for side in SIDES},
        opaque_calls={side: sum(models.is_replayed(side, c) for c in models.graphs[side].calls) for side in SIDES},
        unused_calls={side: len(models.sides[side].capture.calls) - len(models.graphs[side].calls) for side in SIDES},
        unpaired_parameters={side: _unpaired(models, side, used_only=not synced) for side in SIDES},
    )

    def renumbered(items: Sequence[Finding]) -> tuple[Finding, ...]:
        return tuple(item if item.region is None else replace(item, region=position.get(item.region)) for item in items)

    remarks = [*_remarks(models), *(_crossed_names(models) if synced else ())]
    in_doubt = judgement.in_doubt or any(remark.kind == DOUBT for remark in remarks)
    return Report(
        "mismatch" if findings else "inconclusive" if in_doubt else "match",
        renumbered(findings),
        renumbered([*judgement.notes, *remarks]),
        coverage,
        regions,
        {s: SideSummary(name, models.sides[s].capture.environment) for s, name in zip(SIDES, names, strict=True)},
    )


def _lone_outputs(models: ModelPair, lone: Sequence[OutputPair]) -> Iterator[Finding]:
    for side in SIDES:
        if own := [pair for pair in lone if getattr(pair, opposite(side)) is None]:
            names = [output_name(pair.path) for pair in own]
            call = models.graphs[side].producer.get(getattr(own[0], side))
            places = {side: call.place if call else None}
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            yield Finding(
                "definition",
                f"Only {models.name(side)} returns {', '.join(names[:_MOST_NAMES])}{more}.",
                places.get("a"),
                places.get("b"),
                fix=f"Return the same values on both sides, or pass --ignore {names[0]}.",
            )


def _unpaired(models: ModelPair, side: SideName, *, used_only: bool) -> tuple[str, ...]:
    graph = models.graphs[side]
    paired = {getattr(pair, side).piece.parameter for pair in models.weights if pair.layout}
    return tuple(
        name
        for name, value in graph.capture.values.items()
        if value.kind == "parameter" and name not in paired and not name.endswith("num_batches_tracked")
        if graph.consumers[name] or not used_only
    )


def _remarks(models: ModelPair) -> Iterator[Finding]:
    for side in SIDES:
        for remark in models.sides[side].capture.remarks:
            places = {side: remark.place}
            kind = DOUBT if remark.hides_results else remark.message
            yield Finding("unexplained", remark.message, places.get("a"), places.get("b"), side=side, kind=kind)


def _crossed_names(models: ModelPair) -> Iterator[Finding]:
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
