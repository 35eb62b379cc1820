"""Bring the pieces of a batch to the other run's scale, and note in the update what they add up to."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.capture import Accumulation, Capture
from onnxdiff.recording.store import TensorWriter
from onnxdiff.recording.trainer import stored


def scaled(capture: Capture, factor: float, scratch: Path) -> Capture:
    """As if its loss had been multiplied by this factor."""
    if factor == 1 or capture.gradients is None:
        return capture
    store = TensorWriter(scratch / f"{uuid4().hex}.tensors")
    for name, array in capture.gradients.items():
        # Unscaled, a float16 gradient would underflow. bfloat16 has the range, and still says that it is coarse.
        dtype = "bfloat16" if array.dtype == np.float16 else array.dtype
        store.add(name, np.asarray(real(array) * factor).astype(dtype))
    return replace(capture, gradients=store.tensors)


def accumulated(
    last: Capture, pieces: Sequence[Capture], scratch: Path, scales: Sequence[float], **more: Any
) -> Capture:
    """The capture that holds the update, with the sum of the scaled pieces' gradients. `more` is for `Accumulation`."""
    if last.update is None:
        return last
    total: dict[str, np.ndarray] = {}
    for piece in pieces:
        for name, gradient in (piece.gradients or {}).items():
            if piece.values[name].kind == "parameter":
                total[name] = np.asarray(total[name] + gradient) if name in total else gradient
    summed = Accumulation(stored(total, scratch) if pieces[1:] else total, tuple(scales), **more)
    return replace(last, update=replace(last.update, accumulation=summed))
