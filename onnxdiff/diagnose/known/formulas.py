"""What Paddle computes, in terms of torch's call of the same name. There is one for each row of the sign `formula`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TorchCall:
    operands: Sequence[np.ndarray]
    named: Mapping[str, Any]
    """The operands and the arguments, by torch's names."""
    run: Callable[..., np.ndarray]
    """Replays it on the given operands, with keywords for other arguments."""

    @property
    def x(self) -> np.ndarray:
        return self.operands[0]


def _log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = x - x.max(axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def _weighted_soft_labels(call: TorchCall, *, soft: bool) -> np.ndarray:
    x, target, weight = call.operands
    if (target.ndim == x.ndim) != soft:
        raise ValueError("the other row's kind of labels")
    smoothing, classes = call.named["label_smoothing"], x.shape[1]
    shares = (np.moveaxis(target, 1, -1) if soft else np.eye(classes)[target]) * (1 - smoothing) + smoothing / classes
    weights = shares @ weight
    losses = -(shares * _log_softmax(np.moveaxis(x, 1, -1).astype(np.float64), -1)).sum(-1) * weights
    return _reduced(call, losses, weights.sum())


def _hinge(call: TorchCall) -> np.ndarray:
    losses = call.run(call.operands, reduction="none") * (np.abs(call.operands[1]) == 1)
    return _reduced(call, losses, losses.size)


def _reduced(call: TorchCall, losses: np.ndarray, count: float) -> np.ndarray:
    return np.asarray({"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[call.named["reduction"]])


def _padding_row(call: TorchCall) -> np.ndarray:
    ids, table = call.named["input"], call.named["weight"]
    return np.where((ids == call.named["padding_idx"] % len(table))[..., None], 0, table[ids])


def _cosine(call: TorchCall) -> np.ndarray:
    (x, y), axis = (each.astype(np.float64) for each in call.operands), call.named["dim"]
    return np.asarray((x * y).sum(axis) / np.maximum(np.sqrt((x * x).sum(axis) * (y * y).sum(axis)), call.named["eps"]))


def _pad(call: TorchCall) -> np.ndarray:
    widths = np.reshape(call.named["pad"], (call.x.ndim, 2))
    return call.run(call.operands, pad=widths[::-1].ravel().tolist())


def _attention(call: TorchCall) -> np.ndarray:
    return call.run([*(x.swapaxes(1, 2) for x in call.operands[:3]), *call.operands[3:]]).swapaxes(1, 2)


def _split(call: TorchCall) -> list[np.ndarray]:
    count = call.named.get("split_size_or_sections", call.named.get("split_size"))
    return np.split(call.x, int(count), call.named["dim"])


def _unfold(call: TorchCall) -> np.ndarray:
    return call.run(call.operands, stride=call.named["dilation"], dilation=call.named["stride"])


def _last_window(call: TorchCall) -> np.ndarray:
    """It lies in the padding alone, and so gives the lowest float."""
    result = call.run(call.operands)
    size, stride, padding = (
        np.broadcast_to(call.named[name] or default, call.x.ndim - 2)
        for name, default in (("kernel_size", 1), ("stride", call.named["kernel_size"]), ("padding", 0))
    )
    counts = -((size - 2 * padding - call.x.shape[2:]) // stride) + 1
    widths = [(0, 0), (0, 0), *((0, extra) for extra in counts - result.shape[2:])]
    return np.pad(result, widths, constant_values=np.finfo(result.dtype).min)


def _index_add(call: TorchCall) -> np.ndarray:
    cleared = call.x.copy()
    cleared[call.named["index"]] = 0
    return call.run([cleared, *call.operands[1:]])


def _kl_div(call: TorchCall) -> np.ndarray:
    return call.run([call.x, np.maximum(call.operands[1], 0)])


FORMULAS: Mapping[str, Callable[[TorchCall], Any]] = {
    "cross-entropy-ignored-mean": lambda call: call.run(call.operands, reduction="sum") / call.operands[1].size,
    "cross-entropy-weights-smoothing": lambda call: _weighted_soft_labels(call, soft=False),
    "cross-entropy-weights-soft-labels": lambda call: _weighted_soft_labels(call, soft=True),
    "cross-entropy-class-axis": lambda call: call.run([np.moveaxis(call.x, -1, 1), *call.operands[1:]]),
    "ctc-log-softmax": lambda call: call.run([_log_softmax(call.x, -1), *call.operands[1:]]),
    "kl-div-negative-target": _kl_div,
    "hinge-embedding-other-labels": _hinge,
    "cosine-embedding-epsilon": lambda call: call.run([*(x / 10**0.5 for x in call.operands[:2]), call.operands[2]]),
    "embedding-padding-row": _padding_row,
    "cosine-epsilon": _cosine,
    "pad-order": _pad,
    "attention-layout": _attention,
    "linear-weight-layout": lambda call: call.run([call.x, call.operands[1].T, *call.operands[2:]]),
    "split-sections": _split,
    "unfold-argument-order": _unfold,
    "fold-argument-order": _unfold,
    "max-pool-last-window": _last_window,
    "interpolate-to-one": lambda call: (
        call.run(call.operands, align_corners=True) if 1 in np.ravel(call.named["size"]) else call.run(call.operands)
    ),
    "matrix-norm": lambda call: np.linalg.norm(call.x.ravel(), call.named["ord"]),
    "scatter-clears-rows": _index_add,
    "hardshrink-threshold": lambda call: np.where(np.abs(call.x) >= call.named["lambd"], call.x, 0),
    "diagonal-axes": lambda call: np.diagonal(call.x, call.named["offset"]),
    "cross-product-axis": lambda call: np.cross(call.x, call.operands[1], axis=call.x.shape.index(3)),
    "erfinv-range": lambda call: call.run([np.clip(call.x, -1, 1)]),
    "softmax-implicit-axis": lambda call: call.run(
        call.operands, dim=-1 if call.named["dim"] is None else call.named["dim"]
    ),
}
