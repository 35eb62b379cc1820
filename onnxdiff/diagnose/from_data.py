"""Tell where Python took a number or a branch from a tensor, just before the calls that differ."""

from typing import Any

from onnxdiff.core.capture import Call, Readout
from onnxdiff.core.place import short_location
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.diagnose.sources import is_condition
from onnxdiff.verify.alignment import AlignedCalls
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.replacements import Fix

_WRITTEN_DIGITS = 4  # a constant in source code seldom has more
_LOOKED_BACK = 2  # calls between a read and the first call that differs


def is_from_data(aligned: AlignedCalls, fix: Fix) -> bool:
    """Whether the number that a fix sets or replaces is likely to be another on the next input."""
    numbers = [*fix.arguments.values(), *map(fix.call.arguments.get, fix.arguments)]
    return any(map(_is_long, numbers)) and any(call.follows_readout for side in SIDES for call in aligned.calls(side))


def takes_data(call: Call) -> bool:
    """Whether one of its arguments is likely to be another on the next input."""
    return call.follows_readout and any(map(_is_long, call.arguments.values()))


def _is_long(value: object) -> bool:
    return isinstance(value, float) and float(f"{value:.{_WRITTEN_DIGITS}g}") != value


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
    if not reads or (aligned.same_spelling and not aligned.differing):
        return ""
    seen = ", and ".join(read_words(models, side, read) for side, read in reads.items())
    if len(values) > 1 and values[0] == values[1]:
        # Python can hold equal numbers against other limits, and no call shows that.
        tested = all(models.sides[side].live and is_condition(read[0].place) for side, read in reads.items())
        if tested and not aligned.same_spelling and not isinstance(values[0], bool):
            return f" This follows a Python condition on data, so the sides may have taken different branches: {seen}."
        return ""
    if len(values) > 1 and all(isinstance(value, bool) for value in values):
        return f" This follows a Python branch on data, and the sides took different branches: {seen}."
    return f" An argument or a branch may come from the data: {seen}."
