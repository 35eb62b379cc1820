"""A stored capture as one side of a comparison."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Capture
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.nested import leaves, select
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.side import Side
from onnxdiff.storage.reading import StoredCapture
from onnxdiff.storage.tagged import Unstored

_NOT_LIVE = (
    "{} is a capture, whose weights cannot be changed or saved. --sync-weights copies B's weights into A, so put the "
    "capture second and a model first."
)


class StoredSide(Side):
    live = replays = False

    def __init__(self, stored: StoredCapture) -> None:
        self.stored = stored

    def capture(self) -> Capture:
        return self.stored.capture

    def audit(self) -> tuple[Audit, ...]:
        return self.stored.audits

    def use_inputs(self, inputs: Inputs) -> None:
        check_inputs(self.stored, inputs)

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        raise OnnxdiffError(_NOT_LIVE.format(self.stored.folder))

    def save_weights(self, path: Path) -> None:
        raise OnnxdiffError(_NOT_LIVE.format(self.stored.folder))


def inputs_of(stored: StoredCapture) -> Inputs:
    """The arguments that the captured model was given, for a live model that is compared with it."""
    if lost := select([stored.inputs.args, stored.inputs.kwargs], lambda leaf: type(leaf) is Unstored):
        raise OnnxdiffError(
            f"The model in {stored.folder} was given an argument of type {lost[0].type_name}, which a capture "
            "cannot hold. Pass the same inputs yourself, or capture the other model too."
        )
    return stored.inputs.map_arrays(np.array)


def check_comparable(a: StoredCapture, b: StoredCapture) -> None:
    """Refuse two captures that were not made of the same inputs in the same mode."""
    if a.options.train != b.options.train:
        trained, other = (a, b) if a.options.train else (b, a)
        raise OnnxdiffError(
            f"{trained.folder} was captured in train mode and {other.folder} in eval mode. Capture both in one mode."
        )
    if difference := _difference(_arguments(a), _arguments(b)):
        raise OnnxdiffError(
            f"{a.folder} and {b.folder} were captured on different inputs: {difference}. Capture both on the same ones."
        )


def check_inputs(stored: StoredCapture, given: Inputs) -> None:
    """Refuse inputs for a live model that are not those of the capture that it is compared with."""
    if difference := _difference(_arguments(stored), _flat(given)):
        raise OnnxdiffError(f"{stored.folder} was captured on other inputs: {difference}. Leave the inputs out.")


def _flat(inputs: Inputs) -> dict[str, object]:
    return dict([*leaves(inputs.args), *leaves(inputs.kwargs)])


def _arguments(stored: StoredCapture) -> dict[str, object]:
    return _flat(stored.inputs) | {path: stored.capture.tensors[name] for path, name in stored.capture.inputs.items()}


def _difference(a: Mapping[str, object], b: Mapping[str, object]) -> str | None:
    lost = tuple(f"{path}." for side in (a, b) for path, leaf in side.items() if type(leaf) is Unstored)
    for path in {**a, **b}:
        x, y = a.get(path), b.get(path)
        if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
            if x.shape != y.shape:
                return f"input {path} has the shapes {list(x.shape)} and {list(y.shape)}"
            if not _same_numbers(x, y):
                return f"the values of input {path} differ"
        elif f"{path}.".startswith(lost):
            continue
        elif path not in a or path not in b:
            return f"only one has an input {path}"
        elif isinstance(x, np.ndarray) or isinstance(y, np.ndarray):
            return f"input {path} is a tensor in only one"
        elif x != y and (x == x or y == y):
            return f"input {path} is {x!r} in one and {y!r} in the other"
    return None


def _same_numbers(a: np.ndarray, b: np.ndarray) -> bool:
    """Each side casts floats to its model's type, so they are compared in the narrower one."""
    if is_float(a.dtype) and is_float(b.dtype):
        narrow = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(all="ignore"):
            a, b = a.astype(narrow, copy=False), b.astype(narrow, copy=False)
    return bool(np.all((a == b) | ((a != a) & (b != b))))
