"""Word a difference between two mixtures of experts, without the calls that only hand the tokens around."""

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Call
from onnxdiff.core.graph import casts
from onnxdiff.core.operations import LOOKUPS, label
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.definitions import call_names
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.exports import for_export
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.match.experts import PRODUCTS
from onnxdiff.verify.model_pair import ModelPair

_DISPATCH = frozenset(
    """add concat cumsum gathernd histc indexadd indexcopy indexput maskedfill putalongaxis scatter scatteradd
    scatterndadd setitem stack sum takealongaxis zeroslike emptylike newzeros newempty mul""".split()  # noqa: SIM905
)


def recognise(context: RegionContext) -> Explanation | None:
    models, region = context.models, context.region
    experts = {side: models.expert_calls(region, side) for side in SIDES}
    if not all(experts.values()) or context.fix:
        return None
    steps = {side: _steps(models, region, side) for side in SIDES}
    only = {"a": steps["a"].keys() - steps["b"].keys(), "b": steps["b"].keys() - steps["a"].keys()}
    lone = {side: [call for name, call in steps[side].items() if name in only[side]] for side in SIDES}
    if any(lone.values()):
        parts = [f"only {models.name(side)} calls {call_names(lone[side])}" for side in SIDES if lone[side]]
        message, fix = f"In the mixture of experts, {', and '.join(parts)}.", "Route and compute alike on both sides."
    else:
        message = "The two mixtures of experts make the same kinds of call, and give other results on the same input."
        fix = "Check which weight the router gives to each token and expert, and where it is applied."
    a, b = ((lone[side] or experts[side])[0].place for side in SIDES)
    return for_export(models, context.aligned, None, Explanation(sentence(message), a, b, fix=fix, kind=message))


def _steps(models: ModelPair, region: Region, side: SideName) -> dict[str, Call]:
    """The first call of each kind that computes with floats."""
    values = models.sides[side].capture.values
    return {
        name: call
        for call in reversed(models.computing(region, side))
        if call.inputs and all(is_float(values[x].dtype) for x in (call.inputs[0], call.outputs[0]))
        if (name := label(call.place.op)) not in _DISPATCH | LOOKUPS | PRODUCTS and not casts(call)
    }
