"""A capture's trials. They are optional, and their tensors lie in a file of their own."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from onnxdiff.core.capture import Value
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.trial import StoredTrial, Trial
from onnxdiff.storage import schema, tensors
from onnxdiff.storage.limits import Refused


def trial_tensors(trials: Sequence[StoredTrial]) -> tuple[dict[str, Value], dict[str, np.ndarray]]:
    arrays = {f"{number}/{name}": array for number, each in enumerate(trials) for name, array in _arrays(each)}
    return {name: Value(name, x.shape, x.dtype.name, "result") for name, x in arrays.items()}, arrays


def trial_entries(trials: Sequence[StoredTrial]) -> list[schema.TrialEntry]:
    def entry(array: np.ndarray) -> schema.ValueEntry:
        return schema.ValueEntry(shape=list(array.shape), dtype=array.dtype.name, kind="result")

    return [
        schema.TrialEntry(name=x.name, rounding=x.rounding, values={name: entry(array) for name, array in _arrays(x)})
        for x in trials
    ]


def read_trials(run: schema.RunEntry, given: Inputs, file: Callable[[], Path]) -> tuple[StoredTrial, ...]:
    """Each has the arguments of `given`, with other arrays."""
    values = {
        (key := f"{number}/{name}"): Value(key, tuple(each.shape), each.dtype, "result")
        for number, entry in enumerate(run.trials)
        for name, each in entry.values.items()
    }
    arrays = tensors.mapped(file(), values) if values else {}

    def read(number: int, entry: schema.TrialEntry) -> StoredTrial:
        def group(kind: str) -> dict[str, np.ndarray]:
            return {x.removeprefix(kind): arrays[f"{number}/{x}"] for x in entry.values if x.startswith(kind)}

        def inputs(kind: str) -> Inputs:
            if len(own := group(kind)) != len(given.arrays()):
                raise Refused(f"trial {number} has other inputs than the model takes")
            return given.with_arrays(map(np.array, own.values()))

        trial = Trial(inputs("input/"), inputs("earlier/") if group("earlier/") else None)
        return StoredTrial(entry.name, trial, group("output/"), entry.rounding)

    return tuple(read(number, entry) for number, entry in enumerate(run.trials))


def _arrays(stored: StoredTrial) -> Iterator[tuple[str, np.ndarray]]:
    for kind, inputs in (("input", stored.trial.inputs), ("earlier", stored.trial.earlier or Inputs())):
        yield from ((f"{kind}/{position}", array) for position, array in enumerate(inputs.arrays()))
    yield from ((f"output/{path}", array) for path, array in stored.outputs.items())
