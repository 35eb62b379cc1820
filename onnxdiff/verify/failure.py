"""The claims about a run of A that raised where B runs. Its last call is tried again with what B gives its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from onnxdiff.core.arguments import differences
from onnxdiff.core.arrays import is_float, same_values
from onnxdiff.core.capture import Arguments, Call, Failure
from onnxdiff.core.claims import Claim, Differs, Observable, Unknown, Witness
from onnxdiff.core.mode import OPERAND
from onnxdiff.core.result import Result, claimed
from onnxdiff.match.failure import Meeting
from onnxdiff.match.outputs import OutputPair
from onnxdiff.verify.experiment import attempt
from onnxdiff.verify.forward import Forward
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.witnesses import ResultsDiffer

_OUTPUTS = Observable("output", "the outputs")


@dataclass(frozen=True)
class Cure:
    """What of B's call it takes for A's to run."""

    operands: Sequence[int] = ()
    """By their positions in A's call."""
    arguments: Arguments = field(default_factory=dict)


@dataclass(frozen=True)
class Stop:
    """Where A raised, and what B does there."""

    failure: Failure
    meeting: Meeting
    cure: Cure | None

    def compared(self, models: ModelPair) -> list[OutputPair]:
        """The operands that must be equal. Others may be factored in two ways, which later calls would have evened."""
        own, (a, b) = self.failure.call, models.graphs.values()
        has_weights = any(len(a.shape(x)) > 1 for x in a.parameter_views.intersection(own.inputs))
        return [
            OutputPair(f"{OPERAND}{at + 1}", own.inputs[at], value)
            for at, value in self.meeting.operands.items()
            if own.inputs[at] in a.producer or value in b.producer
            if (self.cure and at in self.cure.operands) or (has_weights and a.shape(own.inputs[at]) == b.shape(value))
        ]


@dataclass(frozen=True, eq=False)
class Raises(Witness):
    models: ModelPair
    stop: Stop
    origin: int | None
    """The region whose difference the error was shown to follow from."""
    suspect: int | None
    """One that leads to its operands, and gives another shape."""

    @property
    def fault(self) -> str:
        return f"a raises {self.stop.failure.error.partition(':')[0]}"


def stop_of(models: ModelPair) -> Stop | None:
    if (failure := models.sides["a"].capture.failure) is None:
        return None
    meeting = Meeting(models.graphs["a"], models.graphs["b"], models.regions, failure)
    if meeting.call is None or not meeting.same_operation:
        return Stop(failure, meeting, None)
    return Stop(failure, meeting, _cure(models, failure.call, meeting.call, meeting.operands))


def verify_stop(forward: Forward, stop: Stop) -> Result:
    """The second claim stays whatever is waived, so that such a run never matches."""
    models, own, faults = forward.models, stop.failure.call, forward.known.faults
    cured = [own.inputs[at] for at in stop.cure.operands] if stop.cure else []
    made = {value for call in models.graphs["a"].behind(cured or own.inputs) for value in call.outputs}
    leading = [index for index in sorted(faults) if models.regions[index].a.output in {*made, *cured}]
    reshaped = [index for index in leading if _changes_form(models, index, faults[index])]
    values = models.sides["a"].capture.values
    # Other floats in the same shape stop no call. Other indices do.
    indices = leading if not all(is_float(values[name].dtype) for name in cured) else []
    ends = [index for index in leading if models.regions[index].a.output in cured]
    origin = next(iter(reshaped + ends + indices[::-1]), None) if cured else None
    witness = Raises(models, stop, origin, next(iter(reshaped), None))
    return claimed(
        Claim((_OUTPUTS,), Differs(witness)), Claim((_OUTPUTS,), Unknown("side a raises before it gives them"))
    )


def _changes_form(models: ModelPair, index: int, fault: Witness) -> bool:
    a, b = (models.recorded(models.regions[index], side) for side in models.sides)
    return isinstance(fault, ResultsDiffer) and (not fault.divergence.same_shape or a.dtype != b.dtype)


def _cure(models: ModelPair, own: Call, other: Call, operands: Mapping[int, str]) -> Cure | None:
    """The least that makes the call run: one operand, all of them, the arguments, or both."""
    side, theirs = models.sides["a"], models.sides["b"].capture.tensors
    given = [side.capture.tensors[name] for name in own.inputs]

    def is_unlike(at: int) -> bool:
        a, b = given[at], theirs[operands[at]]
        return a.shape != b.shape or a.dtype != b.dtype or not (is_float(a.dtype) or same_values(a, b))

    def runs(cure: Cure) -> bool:
        assert side.replay is not None
        inputs = [theirs[operands[at]] if at in cure.operands else array for at, array in enumerate(given)]
        side.replay(own.index, inputs, cure.arguments or None)
        return True

    unlike = tuple(filter(is_unlike, operands))
    stated = differences(own, other, given[0].ndim if given else 0)
    arguments = {name: value for each in stated for name, value in each.correction("a").items()}
    subsets = dict.fromkeys([(), *((at,) for at in unlike), unlike])
    cures = (Cure(subset, changes) for changes, subset in product([{}, arguments], subsets) if subset or changes)
    return next((cure for cure in cures if attempt(runs, cure)), None)
