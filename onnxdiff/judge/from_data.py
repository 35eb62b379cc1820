"""Tell where Python took a number or a branch from a tensor, just before the calls that differ."""

from typing import Any

from onnxdiff.core.capture import Readout
from onnxdiff.core.place import short_location
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.judge.blame import AlignedCalls
from onnxdiff.judge.fixes import Fix
from onnxdiff.judge.model_pair import ModelPair

_WRITTEN_DIGITS = 4  # a constant in source code seldom has more
_LOOKED_BACK = 2  # calls between a read and the first call that differs


def is_from_data(aligned: AlignedCalls, fix: Fix) -> bool:
    """Whether the number that a fix sets or replaces is likely to be another on the next input."""
    numbers = [*fix.arguments.values(), *map(fix.call.arguments.get, fix.arguments)]
    long = any(isinstance(x, float) and float(f"{x:.{_WRITTEN_DIGITS}g}") != x for x in numbers)
    return long and any(call.follows_readout for side in SIDES for call in aligned.calls(side))


def read_before(models: ModelPair, aligned: AlignedCalls, side: SideName) -> tuple[Readout, Any] | None:
    """The last single value that Python read, if that was just before this side's calls or among them."""
    capture, calls = models.sides[side].capture, aligned.calls(side)
    for readout in reversed(capture.readouts) if calls else ():
        value = capture.tensors[readout.value]
        if value.size == 1 and calls[0].index - _LOOKED_BACK <= readout.before_call <= calls[-1].index:
            return readout, value.item()
    return None


def read_words(models: ModelPair, side: SideName, read: tuple[Readout, Any]) -> str:
    readout, value = read
    shown = f"{value:.6g}" if isinstance(value, float) else value
    return f"{models.name(side)} read {shown} at {short_location(readout.place)}"


def branch_remark(models: ModelPair, aligned: AlignedCalls) -> str:
    """Another branch is claimed only where the two sides read other truth values."""
    reads = {side: read for side in SIDES if (read := read_before(models, aligned, side))}
    values = [value for _, value in reads.values()]
    if not reads or (aligned.same_spelling and not aligned.differing) or (len(values) > 1 and values[0] == values[1]):
        return ""
    seen = ", and ".join(read_words(models, side, read) for side, read in reads.items())
    if len(values) > 1 and all(isinstance(value, bool) for value in values):
        return f" This follows a Python branch on data, and the sides took different branches: {seen}."
    return f" An argument or a branch may come from the data: {seen}."
