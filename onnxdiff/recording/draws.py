"""Tell a call that is random from one that only advances a generator, as attention kernels do on a GPU."""

from dataclasses import replace

import numpy as np

from onnxdiff.core.arrays import is_float, same_bits
from onnxdiff.core.capture import Call
from onnxdiff.core.program import without_dropout
from onnxdiff.recording.replay import NativeStep
from onnxdiff.recording.snapshot import drawing_from
from onnxdiff.recording.tape import Tape

_REPLAYS = 3


def clear_idle_draws(tape: Tape) -> None:
    """Calls whose results do not depend on what they drew stop counting as random."""
    for call, step in zip(tape.calls, tape.steps, strict=True):
        if call.random and isinstance(step, NativeStep) and _can_tell(call, step, tape) and _repeats(call, step, tape):
            tape.calls[call.index] = replace(call, random=False)


def _can_tell(call: Call, step: NativeStep, tape: Tape) -> bool:
    """A few replays can agree by chance: with a low dropout rate, in a draw of whole numbers, or in custom code."""
    dropping = any(call.arguments[name] for name in without_dropout(call))
    active = call.arguments.get("training", call.arguments.get("train")) is not False
    if step.operation.random or step.operation.key is None or (dropping and active):
        return False
    return any(is_float(x.dtype) and (x != np.rint(x)).any() for x in (tape.arrays[name] for name in call.outputs))


def _repeats(call: Call, step: NativeStep, tape: Tape) -> bool:
    converter = step.converter
    with drawing_from(step.random_state, converter):
        # The first replay draws what the recorded call drew, and each later one goes on from there.
        for _ in range(1 + _REPLAYS):
            inputs = zip(call.inputs, step.traits, strict=True)
            try:
                operands = [converter.to_tensor(tape.arrays[name], like.device, like) for name, like in inputs]
                results = zip(call.outputs, step.outputs(operands, converter.is_tensor), strict=True)
                if not all(same_bits(converter.to_array(result), tape.arrays[name]) for name, result in results):
                    return False
            except Exception:
                return False
    return True
