"""Layers for sequence networks, each with equal respellings, and with faults that an ordinary input hides.

A builder takes the kit, its weights and a variant, which is None for the original.
The layer maps values [batch, length, WIDTH] and a mask [batch, length] to other values of that shape.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from kits import Kit, weight

WIDTH, RANK, USUAL_LENGTH = 8, 2, 12


@dataclass(frozen=True)
class Weights:
    name: str
    trained: bool
    """Until training, some weights are all zeros or all ones."""

    def drawn(self, part: str, *shape: int) -> np.ndarray:
        return weight(f"{self.name}.{part}", *shape)

    def starting_at(self, value: float, part: str, *shape: int) -> np.ndarray:
        return np.full(shape, value, "f") + 0.5 * self.trained * self.drawn(part, *shape)

    def linear(self, kit: Kit, part: str, outputs: int = WIDTH, inputs: int = WIDTH) -> Any:
        return kit.linear(self.drawn(part, outputs, inputs), 0.3 * self.drawn(f"{part}.bias", outputs))


Builder = Callable[[Kit, Weights, str | None], Any]
LAYERS: dict[str, Builder] = {}
VARIANTS: dict[str, list[tuple[str, str]]] = {}
"""Layers and their variants, by what hides the fault, or under "respelled"."""


def layer(**variants: tuple[str, ...]) -> Callable[[Builder], Builder]:
    def register(build: Builder) -> Builder:
        LAYERS[build.__name__] = build
        for kind, names in variants.items():
            VARIANTS.setdefault(kind, []).extend((build.__name__, name) for name in names)
        return build

    return register


def _like(kit: Kit, values: Any, x: Any) -> Any:
    return values.astype(x.dtype) if kit.is_paddle else values.to(x.dtype)


def _distances(kit: Kit, x: Any) -> Any:
    positions = kit.ops.arange(x.shape[1])
    return (positions.unsqueeze(1) - positions.unsqueeze(0)).abs()


def _attending(kit: Kit, weights: Weights, adjust: Callable, scale: Callable = lambda x: WIDTH**-0.5) -> Any:
    def run(s: Any, x: Any, mask: Any) -> Any:
        scores = s.query(x) @ kit.permute(s.key(x), 0, 2, 1) * scale(x)
        return x + kit.F.softmax(adjust(scores, mask), -1) @ s.value(x)

    return kit.block(run, **{part: weights.linear(kit, part) for part in ("query", "key", "value")})


@layer(
    mask=("mask never read", "mask on the queries", "mask added as it is"),
    size=("scaled by the length",),
    respelled=("mask by filling",),
)
def attention(kit, weights, variant):
    def adjust(scores, mask):
        if variant == "mask never read":
            return scores
        if variant == "mask by filling":
            return scores.masked_fill(mask.unsqueeze(1) == 0, -1e4)
        kept = _like(kit, mask, scores).unsqueeze(2 if variant == "mask on the queries" else 1)
        return scores + (kept if variant == "mask added as it is" else (1 - kept) * -1e4)

    return _attending(kit, weights, adjust, lambda x: x.shape[1 if variant == "scaled by the length" else 2] ** -0.5)


@layer(size=("no window", "window one wider"), respelled=("window by its last distance",))
def sliding_window(kit, weights, variant):
    window = (16, 32, 64, 256)[np.argmax(weights.drawn("window", 4))] + (variant == "window one wider")

    def adjust(scores, mask):
        if variant == "no window":
            return scores
        distances = _distances(kit, scores)
        outside = distances > window - 1 if variant == "window by its last distance" else distances >= window
        return scores + _like(kit, outside, scores) * -1e4

    return _attending(kit, weights, adjust)


@layer(size=("distances not clipped",), respelled=("distances divided",))
def distance_bias(kit, weights, variant):
    def adjust(scores, mask):
        distances = _like(kit, _distances(kit, scores), scores)
        if variant != "distances not clipped":
            distances = distances.clip(max=32)
        return scores - (distances / 16 if variant == "distances divided" else distances * 0.0625)

    return _attending(kit, weights, adjust)


@layer(
    size=("fixed pooling", "odd frame dropped"),
    batch=("pooled over the batch", "first sample's gate"),
    respelled=("sum over the length",),
)
def excitation(kit, weights, variant):
    def pooled(x):
        if variant == "fixed pooling":
            return x[:, :USUAL_LENGTH].mean(1)
        if variant == "odd frame dropped":
            return x[:, : x.shape[1] // 2 * 2].mean(1)
        if variant == "pooled over the batch":
            return x.mean((0, 1)).unsqueeze(0)
        if variant == "first sample's gate":
            return x[:1].mean(1)
        return x.sum(1) / x.shape[1] if variant == "sum over the length" else x.mean(1)

    return kit.block(
        lambda s, x, mask: x * kit.F.sigmoid(s.gate(pooled(x))).unsqueeze(1), gate=weights.linear(kit, "gate")
    )


@layer(mask=("divided by the length", "padding summed"), batch=("counted over the batch",), respelled=("as a product",))
def masked_mean(kit, weights, variant):
    def run(s, x, mask):
        kept = _like(kit, mask, x).unsqueeze(2)
        if variant == "as a product":
            total = (kept.transpose(1, 2) @ x).squeeze(1)
        else:
            total = (x if variant == "padding summed" else x * kept).sum(1)
        count = kept.sum() if variant == "counted over the batch" else kept.sum(1)
        return x + s.mix(total / (x.shape[1] if variant == "divided by the length" else count)).unsqueeze(1)

    return kit.block(run, mix=weights.linear(kit, "mix"))


@layer(batch=("reshaped to time first", "samples reversed"), respelled=("sample by sample", "batch first"))
def time_first(kit, weights, variant):
    def run(s, x, mask):
        if variant == "batch first":
            return kit.ops.tanh(s.mix(x))
        if variant == "sample by sample":
            return kit.concat([kit.ops.tanh(s.mix(x[i : i + 1])) for i in range(x.shape[0])], 0)
        if variant == "samples reversed":
            x = x.flip(0)
        x = x.reshape([x.shape[1], -1, WIDTH]) if variant == "reshaped to time first" else kit.permute(x, 1, 0, 2)
        return kit.permute(kit.ops.tanh(s.mix(x)), 1, 0, 2)

    return kit.block(run, mix=weights.linear(kit, "mix"))


@layer(zeros=("adapter never applied", "adapter not scaled"), respelled=("adapter merged", "adapter scaled first"))
def adapter(kit, weights, variant):
    def run(s, x, mask):
        if variant == "adapter never applied":
            return s.base(x)
        if variant == "adapter merged":
            return kit.F.linear(x, s.base.weight + 2 * (s.down @ s.up).T, s.base.bias)
        if variant == "adapter scaled first":
            return (2 * x) @ s.down @ s.up + s.base(x)
        update = x @ s.down @ s.up
        return s.base(x) + (update if variant == "adapter not scaled" else update * 2)

    down, up = weights.drawn("down", WIDTH, RANK), weights.starting_at(0, "up", RANK, WIDTH)
    return kit.block(run, base=weights.linear(kit, "base"), down=down, up=up)


@layer(zeros=("another activation", "branch subtracted"), respelled=("silu written out",))
def layer_scale(kit, weights, variant):
    activations = {"another activation": kit.F.relu, "silu written out": lambda x: x * kit.F.sigmoid(x)}

    def run(s, x, mask):
        branch = activations.get(variant, kit.F.silu)(s.mix(x)) * s.gain
        return x - branch if variant == "branch subtracted" else x + branch

    return kit.block(run, mix=weights.linear(kit, "mix"), gain=weights.starting_at(0, "gain", WIDTH))


@layer(zeros=("shift never added", "gain never applied", "shift before gain"), respelled=("divided by the root",))
def rms_norm(kit, weights, variant):
    def run(s, x, mask):
        square = (x * x).mean(-1).unsqueeze(-1) + 1e-5
        x = x / square.sqrt() if variant == "divided by the root" else x * square.rsqrt()
        if variant == "shift before gain":
            return (x + s.shift) * s.gain
        if variant != "gain never applied":
            x = x * s.gain
        return x if variant == "shift never added" else x + s.shift

    return kit.block(run, gain=weights.starting_at(1, "gain", WIDTH), shift=weights.starting_at(0, "shift", WIDTH))


@layer(state=("keeps the first frame", "keeps the output", "keeps nothing"), respelled=("keeps every frame",))
def stream(kit, weights, variant):
    def run(s, x, mask):
        before = kit.ops.zeros_like(x[:, :1]) if s.cache is None else s.cache[:, -1:]
        y = x + s.mix(kit.concat([before, x[:, :-1]], 1))
        if variant != "keeps nothing":
            frames = y if variant == "keeps the output" else x
            kept = {"keeps the first frame": slice(1), "keeps every frame": slice(None)}.get(variant, slice(-1, None))
            s.cache = frames[:, kept].detach()
        return y

    return kit.block(run, mix=weights.linear(kit, "mix"), cache=None)


@layer(state=("offset moves by one", "offset stays"), respelled=("offset in the range",))
def positions(kit, weights, variant):
    def run(s, x, mask):
        if variant == "offset in the range":
            steps = kit.ops.arange(s.offset, s.offset + x.shape[1])
        else:
            steps = kit.ops.arange(x.shape[1]) + s.offset
        s.offset += {"offset moves by one": 1, "offset stays": 0}.get(variant, x.shape[1])
        return x + kit.ops.sin(_like(kit, steps, x).unsqueeze(1) * s.rates)

    return kit.block(run, rates=0.1 * weights.drawn("rates", WIDTH), offset=0)


@layer(state=("momentum reversed",), respelled=("moved by the difference",))
def running_level(kit, weights, variant):
    def run(s, x, mask):
        y, mean = x - s.level, x.mean(1).mean(0).detach()
        if variant == "moved by the difference":
            s.level = s.level + 0.1 * (mean - s.level)
        else:
            momentum = 0.1 if variant == "momentum reversed" else 0.9
            s.level = momentum * s.level + (1 - momentum) * mean
        return y

    block = kit.block(run)
    block.register_buffer("level", kit.tensor(0.3 * weights.drawn("level", WIDTH)))
    return block
