"""The port raises where the reference runs."""

from dataclasses import replace

from onnxdiff.core.arguments import IRRELEVANT
from onnxdiff.core.capture import Call
from onnxdiff.core.edits import OtherOperand, SetArguments
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import short_location
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.text import cut, listed, sentence
from onnxdiff.diagnose.causes.earlier_shape import shape_words, where_shapes_part
from onnxdiff.diagnose.causes.extra_index import fewer_results
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.fixes import as_keywords
from onnxdiff.diagnose.operands import value_name
from onnxdiff.verify.alignment import place_of
from onnxdiff.verify.failure import Raises
from onnxdiff.verify.model_pair import ModelPair

_LONGEST_CALL = 400


def recognise(context: Context[Raises]) -> Explanation | None:
    witness, models, stop = context.witness, context.witness.models, context.witness.stop
    own, other, cure = stop.failure.call, stop.meeting.call, stop.cure
    port, reference = models.name("a"), models.name("b")
    lines = [sentence(f"{port} raises here, where {reference} runs: {stop.failure.error}")]
    if pair := _unpacked(models, own):
        lines.append(fewer_results(models, pair[1]))
        fix = f"Do not unpack the result of {port}'s {short_name(pair[0].place.op)}. Get the rest with another call."
        return Explanation("\n".join(lines), pair[0].place, pair[1].place, fix=fix)
    if stop.failure.replays:
        lines.append(sentence(f"{port} calls {_call_words(models, 'a', own)}."))
    elif own.inputs:
        lines.append(f"The line reads {listed(_operand_words(models, 'a', own))}.")
    if other:
        verb = "calls" if stop.meeting.same_operation else "goes on with"
        lines.append(sentence(f"{reference} {verb} {_call_words(models, 'b', other)}."))
    if witness.suspect is not None and (calls := models.regions[witness.suspect].a.calls):
        lines.append(f"This may be an effect of the difference at {short_location(calls[-1].place)}.")
    elif not stop.failure.replays:
        ends = {region.a.output: region for region in models.regions}
        parted = filter(None, (where_shapes_part(models, ends[name]) for name in own.inputs if name in ends))
        if pair := next(parted, None):
            lines.append(f"This may come from {short_location(pair[0].place)}: {shape_words(models, *pair)}")
    fix = f"Make {port} do here what {reference} does, and compare again."
    if stop.failure.advice and not any(models.computing(region, "a") for region in models.regions):
        fix += f" Or the two take other inputs: {stop.failure.advice}"
    found = Explanation("\n".join(lines), own.place, place_of(other), fix=fix, edits=(OtherOperand(own.place),))
    if cure is None:
        return found
    changes = [_with_operand(models, own.inputs[at], stop.meeting.operands[at]) for at in cure.operands]
    if cure.arguments:
        changes.append(as_keywords(cure.arguments))
        old = {name: own.arguments.get(name) for name in cure.arguments}
        found = replace(found, edits=(SetArguments(own.place, old, cure.arguments),))
    return replace(found, fix=f"The call runs with {' and '.join(changes)}.")


def as_effect(witness: Raises, origin: Explanation) -> Explanation:
    """The explanation of the earlier difference, with the error that it leads to."""
    failure, models = witness.stop.failure, witness.models
    call = f"{short_name(failure.call.place.op)} at {short_location(failure.call.place)}"
    effect = f"As an effect, {models.name('a')}'s {call} raises {failure.error}"
    return replace(origin, message=f"{origin.message}\n{effect}", a=origin.a or failure.call.place)


def _unpacked(models: ModelPair, raising: Call) -> tuple[Call, Call] | None:
    """A call on the line that raised, which gives one tensor where its counterpart gives several."""
    calls = models.sides["a"].capture.calls
    for region in reversed(models.regions) if raising.place.op == "ValueError" else ():
        a, b = (models.graphs[side].producer.get(region.subgraph(side).output) for side in SIDES)
        on_the_line = a and all(x.place.line == raising.place.line for x in calls[a.index :])
        if a and b and on_the_line and len(a.outputs) == 1 < len(b.outputs):
            return a, b
    return None


def _with_operand(models: ModelPair, own: str, other: str) -> str:
    return f"{models.name('b')}'s operand, {_form(models, 'b', other)}, in place of {value_name(models, 'a', own)}"


def _call_words(models: ModelPair, side: SideName, call: Call) -> str:
    stated = {name: x for name, x in call.arguments.items() if x is not None and name not in IRRELEVANT}
    # A list of tensors leaves a list of their places among the arguments.
    stated = {name: x for name, x in stated.items() if f"{name}.0" not in call.roles and not name.startswith("_")}
    parts = [*_operand_words(models, side, call), as_keywords(stated)]
    return cut(f"{short_name(call.place.op)}({', '.join(filter(None, parts))})", _LONGEST_CALL)


def _operand_words(models: ModelPair, side: SideName, call: Call) -> list[str]:
    return [f"{role}: {_form(models, side, name)}" for role, name in zip(call.roles, call.inputs, strict=False)]


def _form(models: ModelPair, side: SideName, name: str) -> str:
    value = models.sides[side].capture.values[name]
    return f"{value.dtype} {list(value.shape)}"
