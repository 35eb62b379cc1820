"""A reduction has the same values with and without keepdim, which shows only where they are used."""

from onnxdiff.core.edits import SetArguments
from onnxdiff.core.operations import short_name
from onnxdiff.core.report import SIDES
from onnxdiff.diagnose.definitions import differing_arguments
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.exports import for_export
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.verify.alignment import align_calls


def recognise(context: RegionContext) -> Explanation | None:
    models, region = context.models, context.region
    if context.fix:
        return None
    aligned = align_calls(models, region)
    if aligned.differing or len(region.a.calls) != len(region.b.calls) or not aligned.same_spelling:
        return None
    waiting = list(region.sources)
    for index in waiting:  # The list grows, since calls on single elements pass the missing axis on.
        source = models.regions[index]
        if models.recorded(source, "a").ndim == models.recorded(source, "b").ndim:
            continue
        waiting += [each for each in source.sources if each not in waiting]
        for pair in align_calls(models, source).differing:
            if [each.meaning for each in pair.differences] == ["keepdim"]:
                shapes = " against ".join(str(list(models.recorded(source, side).shape)) for side in SIDES)
                message = differing_arguments(models, pair)
                owner = f"{models.name('a')}'s {short_name(pair.a.place.op)}"
                own, other = pair.differences[0]
                found = Explanation(
                    f"{message} The results differ in shape: {shapes}.",
                    pair.a.place,
                    pair.b.place,
                    fix=f"Pass keepdim={other.value} to {owner}.",
                    kind=message,
                    edits=(SetArguments(pair.a.place, {"keepdim": own.value}, {"keepdim": other.value}),),
                )
                return for_export(models, aligned, None, found)
    return None
