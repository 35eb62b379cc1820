"""Add what no region covers to a comparison's result, and number its regions as the report does."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Capture
from onnxdiff.core.graph import Graph, moves
from onnxdiff.core.mode import output_name
from onnxdiff.core.report import SIDES, Coverage, Finding, Observation, SideName, SideSummary, finding_at, opposite
from onnxdiff.core.result import Result, doubted
from onnxdiff.core.text import listed
from onnxdiff.judge.blame import place_of
from onnxdiff.judge.forward import Judgement
from onnxdiff.judge.literals import judge_literals
from onnxdiff.judge.model_pair import ModelPair
from onnxdiff.judge.selection import Selection
from onnxdiff.match.outputs import OutputPair, is_cache


def assemble(
    models: ModelPair, forward: Judgement, result: Result, names: Sequence[str], selection: Selection, *, synced: bool
) -> Result:
    position = {region.index: place for place, region in enumerate(forward.shown(models))}

    def renumbered(items: Sequence[Finding]) -> tuple[Finding, ...]:
        return tuple(item if item.region is None else replace(item, region=position.get(item.region)) for item in items)

    lone = [pair for pair in models.outputs if (pair.a is None or pair.b is None) and not _is_counter(models, pair)]
    for side in SIDES:
        for start, held in _spare_objects(models, side).items():
            lone = [pair for pair in lone if pair not in held]
            message = (
                f"Only {models.name(side)} returns the object {output_name(start[:-1])}. "
                "Its tensors lead to the other outputs, and were judged on the way there."
            )
            result += Result(notes=(Finding("unexplained", message, side=side),))
    unwanted = [pair for pair in lone if selection.leaves_out_output(pair.path)]
    entries = (Observation("output", output_name(x.path), "waived" if x in unwanted else "differs") for x in lone)
    result += Result(tuple(entries), tuple(_lone_outputs(models, [pair for pair in lone if pair not in unwanted])))
    result += judge_literals(models, result, selection)
    for side in SIDES:
        result += recording_remarks(models.sides[side].capture, side)
    coverage = Coverage(
        regions=len(unwanted),
        ignored=len(unwanted),
        calls={side: len(models.sides[side].capture.calls) for side in SIDES},
        opaque_calls={side: _opaque(models, side, forward.states.ignored if selection.only else ()) for side in SIDES},
        unused_calls={side: len(models.sides[side].capture.calls) - len(models.graphs[side].calls) for side in SIDES},
        unpaired_parameters={side: _unpaired(models, side, used_only=not synced) for side in SIDES},
    )
    return replace(
        result,
        findings=renumbered(result.findings),
        notes=renumbered([*result.notes, *(_crossed_names(models) if synced else ())]),
        regions=tuple(result.regions[index] for index in position),
        coverage=coverage,
        sides={s: SideSummary(name, models.sides[s].capture.environment) for s, name in zip(SIDES, names, strict=True)},
    )


def _spare_objects(models: ModelPair, side: SideName) -> dict[str, list[OutputPair]]:
    """The objects that only this side returns and that hold nothing new, as a cache does that is on by default."""
    graph, objects = models.graphs[side], defaultdict(list)
    for pair in models.outputs:
        paths = [path for path, value in graph.capture.outputs.items() if value == getattr(pair, side)]
        path = pair.path if pair.path in paths else next(iter(paths), "")
        if paths and not _is_counter(models, pair) and (start := graph.capture.object_around(path)):
            objects[start].append(pair)
    return {
        start: held
        for start, held in objects.items()
        if all(getattr(x, opposite(side)) is None and _leads_on(graph, getattr(x, side)) for x in held)
    }


def _leads_on(graph: Graph, value: str) -> bool:
    """Whether the compared outputs depend on the value, or on the one of which it is a part, as a window is."""
    call = graph.producer.get(value)
    if graph.consumers[value] or call is None:
        return bool(graph.consumers[value])
    return moves(call) and len(call.inputs) == 1 and _leads_on(graph, call.inputs[0])


def _is_counter(models: ModelPair, pair: OutputPair) -> bool:
    """One whole number that only one side keeps in its cache, such as the count of tokens seen."""
    values = [models.sides[side].capture.values[name] for side in SIDES if (name := getattr(pair, side))]
    return len(values) == 1 and is_cache(pair.path) and not values[0].shape and not is_float(values[0].dtype)


def _lone_outputs(models: ModelPair, lone: Sequence[OutputPair]) -> Iterator[Finding]:
    for side in SIDES:
        if own := [pair for pair in lone if getattr(pair, opposite(side)) is None]:
            names = [output_name(pair.path) for pair in own]
            place = place_of(models.graphs[side].producer.get(getattr(own[0], side)))
            message = f"Only {models.name(side)} returns {listed(names, 4)}."
            fix = f"Return the same values on both sides, or pass --ignore {names[0]}."
            yield replace(finding_at(side, place, "definition", message, fix=fix), side=None)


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


def recording_remarks(capture: Capture, side: SideName) -> Result:
    result = Result()
    for remark in capture.remarks:
        note = finding_at(side, remark.place, "unexplained", remark.message, kind=remark.message)
        hidden = Observation("output", f"all that side {side} returns")
        result += doubted(hidden, note) if remark.hides_results else Result(notes=(note,))
    return result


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
