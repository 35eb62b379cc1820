"""Settle the inputs of calls to hidden code, by trying which values its result depends on."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np

from onnxdiff.core.arrays import same_bits
from onnxdiff.core.capture import Arguments, Call
from onnxdiff.core.nested import select
from onnxdiff.errors import NotEvaluable, short_reason
from onnxdiff.recording.rerun import Invocation, LayerStep, Source, Stored
from onnxdiff.recording.tape import Step, Tape

_MOST_TRIED_ALONE = 16


@dataclass(frozen=True)
class Guess:
    """A call to hidden code, with what its inputs may be."""

    call: int
    step: LayerStep
    """Its sources are certain: the values that were read out just before, and the one that was overwritten."""
    candidates: tuple[tuple[Source, ...], ...]
    """In order of likelihood. A group is tried only if nothing before it explains the result."""


def guess_inputs(
    around: Invocation,
    accessed: Sequence[str],
    consumed: Set[str],
    parameters: Iterable[str],
    overwritten: str | None,
) -> tuple[tuple[Source, ...], tuple[tuple[Source, ...], ...]]:
    """The certain sources and the candidates, given the values accessed since the layer began."""
    first: dict[str, Source] = {}
    for access, value in enumerate(accessed):
        first.setdefault(value, Source(value, access))
    reads = [Source(value, read.access - around.start) for value, read in around.reads.items()]
    certain = [source for source in reads if not around.reads[source.value].used]
    if overwritten in first and overwritten not in around.reads:
        certain.insert(0, first[overwritten])
    own = [Source(name, None) for name in parameters if name.rpartition(".")[0] == around.path]
    taken = {source.value for source in (*reads, *certain, *own)}
    unused = [source for value, source in first.items() if value not in consumed]
    arguments = dict.fromkeys(first[each.value] for each in select(around.arguments, _is_stored))
    groups = (
        [source for source in reads if source not in certain],
        [source for source in unused if source.value not in taken] + own,
        [source for source in arguments if source.value not in taken],
    )
    return tuple(certain), tuple(tuple(group) for group in groups)


@dataclass(frozen=True)
class _Recorded:
    array: np.ndarray

    def __call__(
        self, inputs: Sequence[np.ndarray], overrides: Arguments | None, contiguous: bool
    ) -> tuple[np.ndarray, ...]:
        return (self.array,)


@dataclass(frozen=True)
class _Refused:
    reason: str

    def __call__(
        self, inputs: Sequence[np.ndarray], overrides: Arguments | None, contiguous: bool
    ) -> tuple[np.ndarray, ...]:
        raise NotEvaluable(self.reason)


def settle(guess: Guess, tape: Tape) -> None:
    """Give the call its inputs and its replay. One that depends on nothing is a table built in the forward."""
    call, step = tape.calls[guess.call], guess.step
    recorded = tape.arrays[call.outputs[0]]
    if (trouble := _why_not_repeatable(step, recorded)) is not None:
        assume(guess, tape, trouble)
        return
    for group in guess.candidates:
        step = replace(step, sources=step.sources + _influential(step, group, recorded))
        if any(source.access is not None for source in step.sources):
            break
    _rewrite(tape, call, step.sources, step if step.sources else _Recorded(recorded))


def assume(guess: Guess, tape: Tape, why: str = "a call inside the user's loop is not run again") -> None:
    """Give the call its likeliest inputs, and no replay."""
    likeliest = next((group for group in (guess.step.sources, *guess.candidates) if group), ())
    _rewrite(tape, tape.calls[guess.call], likeliest, _Refused(why))


def _rewrite(tape: Tape, call: Call, sources: Sequence[Source], step: Step) -> None:
    tape.calls[call.index] = replace(call, inputs=tuple(source.value for source in sources), roles=_roles(sources))
    tape.steps[call.index] = step


def _is_stored(leaf: object) -> bool:
    return isinstance(leaf, Stored)


def _roles(sources: Sequence[Source]) -> tuple[str, ...]:
    return tuple(
        source.value.rpartition(".")[2] if source.access is None else f"input.{position}"
        for position, source in enumerate(sources)
    )


def _why_not_repeatable(step: LayerStep, recorded: np.ndarray) -> str | None:
    try:
        (again,) = step([step.arrays[source.value] for source in step.sources])
    except Exception as error:
        return f"its layer cannot be run again ({short_reason(error)})"
    return None if same_bits(again, recorded) else "it gives another result each time that its layer runs"


def _influential(step: LayerStep, group: tuple[Source, ...], recorded: np.ndarray) -> tuple[Source, ...]:
    step = replace(step, sources=step.sources + group)
    if not group or not _moves(step, group, recorded):
        return ()
    if not 1 < len(group) <= _MOST_TRIED_ALONE:
        return group
    return tuple(source for source in group if _moves(step, [source], recorded)) or group


def _moves(step: LayerStep, disturbed: Sequence[Source], recorded: np.ndarray) -> bool:
    """Whether the result changes with these sources, while the others keep their recorded values."""
    for sign in (1, -1):
        arrays = {source: step.arrays[source.value] for source in step.sources}
        inputs = [_disturb(array, sign) if source in disturbed else array for source, array in arrays.items()]
        try:
            if not same_bits(step(inputs)[0], recorded):
                return True
        except Exception:
            # The layer ran on the recorded values, so it is these that stopped it.
            return True
    return False


def _disturb(array: np.ndarray, sign: int) -> np.ndarray:
    """Other values of the same kind. Native code may use integers as indices, so those are shuffled or zeroed."""
    random = np.random.default_rng(0)
    if array.dtype.kind in "biu":
        return random.permutation(array.ravel()).reshape(array.shape) if sign > 0 else np.zeros_like(array)
    moved = array * random.uniform(0.5, 1.5, array.shape) + random.uniform(0, 0.5, array.shape)
    return np.asarray(sign * moved, array.dtype)
