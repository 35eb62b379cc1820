"""Judge a region whose ONNX forms agree, but in which a call failed its audit. The other side is a second opinion."""

from onnxdiff.core.arrays import gap, real
from onnxdiff.core.capture import Call
from onnxdiff.core.claims import Differs
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.reference import tolerances
from onnxdiff.verify.changes import DataOf, SameWeights
from onnxdiff.verify.experiment import Experiment, Failed, attempt
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.witnesses import KernelOff


def off_calls(models: ModelPair, region: Region) -> list[tuple[SideName, Call]]:
    """The calls whose fragments are right and whose native results are not, the worst first."""
    found = [
        (side, call)
        for side in SIDES
        for call in region.subgraph(side).calls
        if models.sides[side].audits[call.index].result in ("kernel", "precision")
    ]
    return sorted(found, key=lambda entry: -models.sides[entry[0]].audits[entry[1].index].excess)


def kernel_claim(plain: Experiment, region: Region) -> Differs | None:
    """If the two frameworks differ on the data that one of them went wrong on. If not, ONNX is the odd one out."""
    for side, call in off_calls(plain.models, region):
        experiment = plain.changed(SameWeights(), DataOf(side))
        native = attempt(experiment.by("native").compare, region)
        alike = attempt(_recorded_alike, experiment, region) if isinstance(native, Failed) else native.agrees
        if not alike:
            return Differs(KernelOff(experiment, region, side, call))
    return None


def _recorded_alike(experiment: Experiment, region: Region) -> bool:
    """With no side to replay, the recorded results still show a fault that both sides share."""
    models, side = experiment.models, experiment.data
    if models.recorded(region, "a").shape != region.layout.shape:
        return False
    expected = experiment.result(region, side).value
    own, other = (real(models.recorded(region, each)) for each in (side, opposite(side)))
    other = region.layout.to_a(other) if side == "a" else region.layout.to_b(other, own.shape)
    return bool(gap(own, other).max(initial=0) * tolerances.SHARED_FAULT < gap(own, expected).max(initial=0))
