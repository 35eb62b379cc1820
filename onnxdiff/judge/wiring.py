"""Findings about calls that are right, and get another tensor, another order of values or another shape."""

from onnxdiff.core.mode import output_name
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName
from onnxdiff.core.text import sentence
from onnxdiff.judge.blame import align_calls, permutes, readers
from onnxdiff.judge.definitions import differing_arguments
from onnxdiff.judge.expressions import rewriting
from onnxdiff.judge.model_pair import ModelPair, Outcome
from onnxdiff.judge.operands import source_name


def wiring_finding(models: ModelPair, region: Region, outcome: Outcome) -> Finding:
    """The calls are right, but one of them is handed another tensor than its counterpart."""
    a, b = (source_name(models, region, side) for side in SIDES)
    verb = "returns" if region.output is not None else "passes on"
    where = f" as {output_name(region.output)}" if region.output else ""
    places = readers(models, region)
    message = sentence(f"{models.name('a')} {verb} {a}{where}, where {models.name('b')} {verb} {b}.")
    return Finding(
        "definition",
        message,
        places["a"],
        places["b"],
        fix=rewriting(models, region, align_calls(models, region)) or "Check which tensor is used here.",
        kind=message,
        evidence=outcome.evidence,
        region=region.index,
    )


def layout_finding(models: ModelPair, region: Region, origin: Region, outcome: Outcome) -> Finding:
    places: dict[SideName, Place | None] = {}
    for side in SIDES:
        calls = [
            *filter(permutes, origin.subgraph(side).calls),
            *region.subgraph(side).calls,
            *origin.subgraph(side).calls,
        ]
        places[side] = calls[0].place if calls else None
    reached = output_name(region.output) if region.output is not None else "a call that depends on their order"
    return Finding(
        "definition",
        f"From here on the two sides hold the same values in another order, and nothing undoes that before {reached}.",
        places["a"],
        places["b"],
        fix="Reorder the axes alike on both sides, or transpose back before the values are flattened or mixed.",
        evidence=outcome.evidence,
        region=region.index,
    )


def kept_axis_finding(models: ModelPair, region: Region, outcome: Outcome) -> Finding | None:
    """A reduction has the same values with and without keepdim, which shows only where they are used."""
    aligned = align_calls(models, region)
    if aligned.differing or len(region.a.calls) != len(region.b.calls) or not aligned.same_spelling:
        return None
    for source in (models.regions[index] for index in region.sources):
        if models.recorded(source, "a").ndim == models.recorded(source, "b").ndim:
            continue
        for pair in align_calls(models, source).differing:
            if [each.meaning for each in pair.differences] == ["keepdim"]:
                shapes = " against ".join(str(list(models.recorded(source, side).shape)) for side in SIDES)
                message = differing_arguments(models, pair)
                owner = f"{models.name('a')}'s {short_name(pair.a.place.op)}"
                return Finding(
                    "definition",
                    f"{message} The results differ in shape: {shapes}.",
                    pair.a.place,
                    pair.b.place,
                    fix=f"Pass keepdim={pair.differences[0].b.value} to {owner}.",
                    evidence=outcome.evidence,
                    kind=message,
                    region=region.index,
                )
    return None
