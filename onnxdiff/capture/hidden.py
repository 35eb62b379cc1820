"""Settle the inputs of calls to hidden code, by trying which values its result depends on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxdiff.capture.ledger import Ledger
from onnxdiff.capture.records import Arguments
from onnxdiff.capture.replay import short_reason
from onnxdiff.capture.rerun import LayerStep, Source
from onnxdiff.capture.store import same_bits
from onnxdiff.errors import NotEvaluable

_MOST_TRIED_ALONE = 16


@dataclass(frozen=True)
class Guess:
    """A call to hidden code. Unless its inputs were seen being read out, the step's sources are only candidates."""

    call: int
    step: LayerStep
    certain: bool
    fallback: tuple[Source, ...]
    """The layer's own inputs."""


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


def settle(guess: Guess, ledger: Ledger) -> None:
    """Give the call its inputs and its replay. One that depends on nothing is a table built in the forward."""
    call, step = ledger.calls[guess.call], guess.step
    recorded = ledger.arrays[call.outputs[0]]
    if (trouble := _why_not_repeatable(step, recorded)) is not None:
        ledger.steps[guess.call] = _Refused(trouble)
        return
    if guess.certain:
        return
    sources = _influential(step, recorded)
    if not any(source.sighting is not None for source in sources):
        sources = _influential(replace(step, sources=guess.fallback), recorded) + sources
    inputs = tuple(source.value for source in sources)
    ledger.calls[guess.call] = replace(call, inputs=inputs, roles=roles_of(sources))
    ledger.steps[guess.call] = replace(step, sources=sources) if sources else _Recorded(recorded)


def roles_of(sources: Sequence[Source]) -> tuple[str, ...]:
    return tuple(
        source.value.rpartition(".")[2] if source.sighting is None else f"input.{position}"
        for position, source in enumerate(sources)
    )


def _why_not_repeatable(step: LayerStep, recorded: np.ndarray) -> str | None:
    try:
        (again,) = step([step.arrays[source.value] for source in step.sources])
    except Exception as error:
        return f"its layer cannot be run again ({short_reason(error)})"
    return None if same_bits(again, recorded) else "it gives another result each time that its layer runs"


def _influential(step: LayerStep, recorded: np.ndarray) -> tuple[Source, ...]:
    if not step.sources or not _moves(step, step.sources, recorded):
        return ()
    if not 1 < len(step.sources) <= _MOST_TRIED_ALONE:
        return step.sources
    return tuple(source for source in step.sources if _moves(step, [source], recorded)) or step.sources


def _moves(step: LayerStep, disturbed: Sequence[Source], recorded: np.ndarray) -> bool:
    arrays = [step.arrays[source.value] for source in step.sources]
    inputs = [
        _disturb(array) if source in disturbed else array for source, array in zip(step.sources, arrays, strict=True)
    ]
    try:
        return not same_bits(step(inputs)[0], recorded)
    except Exception:
        # The layer ran on the recorded values, so it is these that stopped it.
        return True


def _disturb(array: np.ndarray) -> np.ndarray:
    """Other values of the same kind. Integers are only shuffled, since native code may use them as indices."""
    random = np.random.default_rng(0)
    if array.dtype.kind in "biu":
        return random.permutation(array.ravel()).reshape(array.shape)
    return np.asarray(array * random.uniform(0.5, 1.5, array.shape) + random.uniform(0, 0.5, array.shape), array.dtype)
