"""Whether a change keeps the order of the outputs, so that no input lets an argmax or a threshold show it.

A shift of a channel ahead of a tanh is one. Such a change leaves two outputs tied wherever they were tied before.
"""

from collections.abc import Callable

import numpy as np

Run = Callable[[dict], np.ndarray]
"""Gives the output in float64, with the axis of the labels last."""
_TIES, _HALVINGS, _TIED = 4, 44, 1e-9


def keeps_ties(original: Run, changed: Run, inputs: list[dict], *, with_zero: bool) -> bool:
    """Tries the outputs that the change moves most. False where too few ties are found. Tokens allow only a shift."""
    first, found = original(inputs[0]), 0
    if any(x.dtype.kind != "f" for x in inputs[0].values()):
        shifts = (np.ptp(changed(each) - original(each), axis=-1).max() for each in inputs)
        return not with_zero and max(shifts) <= _TIED * np.abs(first).max()
    moved = np.abs(changed(inputs[0]) - first)
    ends = [(end, original(end)) for end in ({k: s * x for k, x in each.items()} for each in inputs for s in (-4, 4))]
    for flat in np.argsort(-moved, None)[:64]:
        index = np.unravel_index(flat, first.shape)

        def lead(y: np.ndarray, index: tuple = index) -> float:
            return y[index] - (0 if with_zero else y[index[:-1]][index[-1] - 1])

        near = inputs[0]
        far = next((end for end, y in ends if (lead(y) > 0) != (lead(first) > 0)), None)
        if far is None:
            continue
        for _ in range(_HALVINGS):
            middle = {key: (near[key].astype("d") + far[key]) / 2 for key in near}
            near, far = (middle, far) if (lead(original(middle)) > 0) == (lead(first) > 0) else (near, middle)
        if max(abs(lead(changed(each))) for each in (near, far)) > _TIED * np.abs(first).max():
            return False
        if (found := found + 1) == _TIES:
            return True
    return False
