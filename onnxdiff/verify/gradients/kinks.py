"""Make a claim of gradients that differ in a replay. Where there is no derivative, that alone is no fault."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxdiff.core.arrays import real, rms
from onnxdiff.core.capture import Call
from onnxdiff.core.claims import Agrees, Differs, Status
from onnxdiff.core.draws import perturbed
from onnxdiff.core.operations import label
from onnxdiff.core.program import BackwardPass, Program
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.sampling import typical_size
from onnxdiff.verify.experiment import attempt
from onnxdiff.verify.gradients.agreement import Apart, disagreements
from onnxdiff.verify.gradients.groups import Group, Target
from onnxdiff.verify.gradients.witnesses import Disagreement, GradientsDiffer


def gradient_claim(group: Group, found: Sequence[Apart], *, passes_differ: bool) -> Status:
    """`passes_differ` says that the two models' own backward passes are visibly apart."""
    disagreements = [
        Disagreement(x.target.pair, x.deviation.relative, x.deviation.describe(), x.deviation.excess, x.imprecise)
        for x in found
    ]
    witness = GradientsDiffer(group.context.models, group.regions, disagreements, _cut(group))
    if any(map(witness.frozen, SIDES)) or not attempt(_only_at_kinks, group, found):
        return Differs(witness)
    witness = replace(witness, at_kinks=True, cut=None)
    if passes_differ and (name := reached_parameter(group, [each.target for each in found])):
        return Differs(replace(witness, reaches=name))
    return Agrees("the gradients differ only where there is no derivative, and that reaches no parameter", witness)


def _only_at_kinks(group: Group, found: Sequence[Apart]) -> bool:
    for each in found:
        a, b = (group.view(each.target, side, group.arrived[side]) for side in SIDES)
        if each.imprecise or not np.array_equal(np.isfinite(a), np.isfinite(b)):
            return False

    def nudged(source: int, array: np.ndarray) -> np.ndarray:
        size = np.where(np.isfinite(array), np.abs(real(array)), 0.0) + (typical_size(array) or 1.0)
        return perturbed(array, max(tolerances.NUDGE, 8 * formats.unit_of([array])) * size, source + 1)

    moved = group.moved(nudged)
    return bool(moved.substitutes) and not disagreements(moved, [each.target for each in found])


def _cut(group: Group) -> tuple[SideName, Call] | None:
    """The last call that passes no gradient back, on the side with more of them. `zeros_like` takes only a shape."""
    cuts = {}
    for side in SIDES:
        cutting = [call for call in group.calls(side) if call.index in group.gradients[side].cuts]
        cuts[side] = [call for call in cutting if not label(call.place.op).endswith("like")]
    side = max(SIDES, key=lambda each: (len(cuts[each]), -len(group.arrived[each])))
    return (side, cuts[side][-1]) if cuts[side] else None


def reached_parameter(group: Group, targets: Sequence[Target]) -> str | None:
    """A trained parameter of B whose gradient the two sides' difference in these targets changes beyond rounding."""
    if pair := next((target.pair for target in targets if target.pair), None):
        return pair.b.piece.parameter
    models, side = group.context.models, group.context.models.sides["b"]
    values = [models.regions[min(target.sources)].b.output for target in targets]
    program = Program.of(models.graphs["b"].behind(values), values)
    own, other = ([group.view(target, each, group.arrived[each]) for target in targets] for each in SIDES)

    def passed_back(upstream: Sequence[np.ndarray]) -> Mapping[Hashable, np.ndarray]:
        stored = side.capture.values
        request = BackwardPass.of(
            program,
            side.capture.tensors.__getitem__,
            lambda x: stored[x].kind == "parameter" and stored[x].requires_grad,
            upstream,
        )
        return side.dense_gradients(request) if request.wanted else {}

    change, size = passed_back([x - y for x, y in zip(own, other, strict=True)]), passed_back(other)
    faint = tolerances.FAINT * max(map(rms, size.values()), default=0.0)
    return next((str(x) for x in change if rms(change[x]) > tolerances.VISIBLE * max(rms(size[x]), faint)), None)
