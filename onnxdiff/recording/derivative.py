"""Make a call that takes a gradient inside `forward` a function of its operands, like any other call.

Its result depends on the calls between the tensors that it is given. So a replay runs those again, and all that they
read, parameters included, counts among its operands. Their roles start with `PATH`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxdiff.core.capture import Arguments
from onnxdiff.core.converter import Converter, Operation, Tensor, Traits
from onnxdiff.errors import NotEvaluable
from onnxdiff.recording.aliases import AliasWrite
from onnxdiff.recording.autograd import calls_between, chained
from onnxdiff.recording.replay import NativeStep
from onnxdiff.recording.tape import Tape

PATH = "path."


def with_its_path(
    converter: Converter, tape: Tape, operation: Operation, given: Sequence[str]
) -> tuple[Operation, dict[str, Traits]]:
    """The operation as it can be replayed, and its further operands."""
    ends, starts = (
        [value for role, value in zip(operation.roles, given, strict=True) if role.partition(".")[0] == name]
        for name in ("outputs", "inputs")
    )
    between = calls_between(tape, starts, ends)
    path = [(tape.calls[i], step) for i, step in between.items() if isinstance(step, NativeStep | AliasWrite)]
    if len(path) < len(between) or any(call.random for call, _ in path):
        return replace(operation, run=_refuse), {}
    known = {*given, *(value for call, _ in path for value in call.outputs)}
    further = {
        value: traits
        for call, step in path
        for value, traits in zip(
            call.inputs, step.traits if isinstance(step, NativeStep) else (step.target, step.alias), strict=True
        )
        if value not in known
    }

    def run(operands: Sequence[Tensor], overrides: Arguments) -> Any:
        tensors = dict(zip([*given, *further], operands, strict=True))
        for value in starts:
            if not (traits := converter.traits(tensors[value])).requires_grad:
                array = converter.to_array(tensors[value])
                tensors[value] = converter.to_tensor(array, traits.device, replace(traits, requires_grad=True))
        for call, step in path:
            results = chained(converter, step, [tensors[value] for value in call.inputs])
            tensors.update(zip(call.outputs, results, strict=True))
        return operation.run([tensors[value] for value in given], overrides)

    roles = (*operation.roles, *(f"{PATH}{index}" for index in range(len(further))))
    return replace(operation, run=run, roles=roles), further


def _refuse(operands: Sequence[Tensor], overrides: Arguments) -> Any:
    raise NotEvaluable("it takes a gradient through a random call, or through code outside the framework")
