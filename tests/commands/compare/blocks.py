"""Blocks for random networks. Each maps [2, 8, 4, 6] to the same shape, has several spellings and can carry a fault.

A builder takes the kit, a name that fixes its weights, a spelling from 0 to 5, and a fault or None.
"""

from dataclasses import dataclass

import numpy as np
from kits import weight

SHAPE = (2, 8, 4, 6)
BLOCKS = {}


@dataclass(frozen=True)
class Block:
    build: object
    definition_faults: tuple
    weight_faults: tuple


def block(definition=(), weights=()):
    def register(build):
        BLOCKS[build.__name__] = Block(build, definition, weights)

    return register


def damaged(w, fault):
    if fault == "element":
        w = w.copy()
        w.flat[5] += 0.01
    return {
        "flipped": w[..., ::-1],
        "transposed": w.swapaxes(0, 1) if w.ndim > 1 else w,
        "half": w.astype("float16").astype("float32"),
        "unloaded": weight("another", *w.shape),
    }.get(fault, w)


def bias(name, size=8):
    return weight(f"{name}.bias", size, scale=0.3)


def around_one(name):
    return np.exp(weight(name, 8, scale=0.3))


def tokens(kit, x):
    return kit.permute(x, 0, 2, 3, 1).reshape([2, 24, 8])


def image(kit, x):
    return kit.permute(x.reshape([2, 4, 6, 8]), 0, 3, 1, 2)


@block(("dilation", "reflect", "no bias"), ("element", "flipped", "unloaded", "half"))
def convolution(kit, name, spelling, fault):
    w, b = damaged(weight(name, 8, 8, 3, 3), fault), None if fault == "no bias" else bias(name)
    options = {"dilation": {"dilation": 2, "padding": 2}, "reflect": {"padding": 1, "padding_mode": "reflect"}}
    options = options.get(fault, {"padding": 1})
    if spelling % 3 == 1 and kit.is_paddle:
        conv = kit.conv(w, b, data_format="NHWC", **options)
        return kit.block(lambda s, x: kit.permute(s.conv(kit.permute(x, 0, 2, 3, 1)), 0, 3, 1, 2), conv=conv)
    if spelling % 3 == 2 and options == {"padding": 1}:
        return kit.block(lambda s, x: s.conv(kit.F.pad(x, [1, 1, 1, 1])), conv=kit.conv(w, b))
    return kit.block(lambda s, x: s.conv(x), conv=kit.conv(w, b, **options))


@block((), ("transposed", "half", "element"))
def pointwise(kit, name, spelling, fault):
    w, b = damaged(weight(name, 8, 8), fault), bias(name)
    if spelling % 3 == 0:
        return kit.block(lambda s, x: s.mix(x), mix=kit.conv(w[..., None, None], b))
    if spelling % 3 == 1:
        return kit.block(lambda s, x: image(kit, s.mix(tokens(kit, x))), mix=kit.linear(w, b))
    return kit.block(lambda s, x: image(kit, tokens(kit, x) @ s.w + s.b), w=w.T.copy(), b=b)


@block(("epsilon", "reordered"), ("statistics",))
def batch_norm(kit, name, spelling, fault):
    mean, variance = (
        (np.zeros(8, "f"), np.ones(8, "f")) if fault == "statistics" else (bias(name + "m"), around_one(name))
    )
    norm = kit.batch_norm(around_one(name + "w"), bias(name), mean, variance, 1e-3 if fault == "epsilon" else 1e-5)
    if fault == "reordered":
        return kit.block(lambda s, x: s.norm(kit.ops.tanh(x)), norm=norm)
    return kit.block(lambda s, x: kit.ops.tanh(s.norm(x)), norm=norm)


@block(("epsilon", "unbiased"), ("element",))
def layer_norm(kit, name, spelling, fault):
    w, b, eps = damaged(around_one(name), fault), bias(name), 1e-3 if fault == "epsilon" else 1e-5
    if spelling % 3 == 0 and fault != "unbiased":
        norm = kit.load(kit.nn.LayerNorm(8, eps), weight=w, bias=b)
        return kit.block(lambda s, x: image(kit, s.norm(tokens(kit, x))), norm=norm)

    def written_out(s, x):
        x = tokens(kit, x)
        centred = x - x.mean(-1, keepdim=True)
        if spelling % 3 == 1 or fault == "unbiased":
            normed = centred / kit.ops.sqrt(x.var(-1, unbiased=fault == "unbiased", keepdim=True) + eps)
        else:
            normed = centred * kit.ops.rsqrt((centred * centred).mean(-1, keepdim=True) + eps)
        return image(kit, s.w * normed + s.b)

    return kit.block(written_out, w=w, b=b)


@block(("groups",))
def group_norm(kit, name, spelling, fault):
    norm = kit.load(kit.nn.GroupNorm(4 if fault else 2, 8), weight=around_one(name), bias=bias(name))
    return kit.block(lambda s, x: s.norm(x), norm=norm)


@block(("missing", "other", "extra"))
def swish(kit, name, spelling, fault):
    def run(s, x):
        y = kit.F.silu(x) if spelling % 2 else x * kit.F.sigmoid(x)
        return {"missing": lambda: x, "other": lambda: kit.F.hardswish(x), "extra": lambda: kit.F.relu(y)}.get(
            fault, lambda: y
        )()

    return kit.block(run)


@block(("tanh",))
def gelu(kit, name, spelling, fault):
    if fault:
        return kit.block(lambda s, x: kit.F.gelu(x, approximate=True if kit.is_paddle else "tanh"))
    return kit.block(lambda s, x: kit.F.gelu(x) if spelling % 2 else 0.5 * x * (1 + kit.ops.erf(x / 2**0.5)))


@block(("slope",))
def leaky(kit, name, spelling, fault):
    slope = 0.1 if fault else 0.2
    return kit.block(lambda s, x: kit.F.leaky_relu(x, slope) if spelling % 2 else kit.ops.maximum(x, x * slope))


@block(("padding", "maximum"))
def pooling(kit, name, spelling, fault):
    if fault == "maximum":
        return kit.block(lambda s, x: kit.F.max_pool2d(x, 3, 1, 1))
    return kit.block(lambda s, x: kit.avg_pool(x, count_padding=fault is None))


@block(("no skip", "scaled", "no activation"), ("flipped",))
def residual(kit, name, spelling, fault):
    def run(s, x):
        y = s.conv(x if fault == "no activation" else kit.F.relu(x))
        y = y * 0.5 if fault == "scaled" else y
        return y if fault == "no skip" else x + y if spelling % 2 else y + x

    return kit.block(run, conv=kit.conv(damaged(weight(name, 8, 8, 3, 3), fault), padding=1))


@block((), ("swapped",))
def branches(kit, name, spelling, fault):
    def run(s, x):
        results = {side: getattr(s, side)(x) for side in ("left", "right")[:: 1 if spelling % 2 else -1]}
        return kit.concat([results["left"], results["right"]], 1)

    left, right = [kit.conv(weight(name + side, 4, 8, 1, 1), bias(name + side, 4)) for side in "lr"][
        :: -1 if fault else 1
    ]
    return kit.block(run, left=left, right=right)


@block(("activation",), ("element",))
def gated(kit, name, spelling, fault):
    gate, up = damaged(weight(name + "gate", 8, 8), fault), weight(name + "up", 8, 8)
    activation = kit.ops.tanh if fault == "activation" else kit.F.silu

    def run(s, x):
        x = tokens(kit, x)
        g, u = s.both(x).chunk(2, -1) if spelling % 2 else (s.gate(x), s.up(x))
        return image(kit, x + (activation(g) * u if spelling % 3 else u * activation(g)))

    if spelling % 2:
        return kit.block(run, both=kit.linear(np.concatenate([gate, up])))
    return kit.block(run, up=kit.linear(up), gate=kit.linear(gate))


@block(("scale", "axis"), ("transposed",))
def attention(kit, name, spelling, fault):
    ws, bs = [weight(name + part, 8, 8) for part in "qkv"], [bias(name + part) for part in "qkv"]
    out = kit.linear(damaged(weight(name, 8, 8), fault), bias(name))

    def run(s, x):
        x = tokens(kit, x)
        parts = s.qkv(x).chunk(3, -1) if spelling % 2 else (s.q(x), s.k(x), s.v(x))
        q, k, v = (kit.permute(part.reshape([2, 24, 2, 4]), 0, 2, 1, 3) for part in parts)
        scale = 8**-0.5 if fault == "scale" else 0.5
        if spelling % 3 == 0 and fault not in ("scale", "axis"):
            mixed = kit.attend(q, k, v)
        else:
            keys = kit.permute(k, 0, 1, 3, 2)
            scores = (q * scale) @ keys if spelling % 3 == 1 else (q @ keys) * scale
            mixed = kit.F.softmax(scores, -2 if fault == "axis" else -1) @ v
        return image(kit, x + s.out(kit.permute(mixed, 0, 2, 1, 3).reshape([2, 24, 8])))

    if spelling % 2:
        return kit.block(run, qkv=kit.linear(np.concatenate(ws), np.concatenate(bs)), out=out)
    return kit.block(run, out=out, **{part: kit.linear(w, b) for part, w, b in zip("qkv", ws, bs, strict=True)})


@block(("gate",), ("unloaded",))
def excitation(kit, name, spelling, fault):
    def run(s, x):
        pooled = kit.F.adaptive_avg_pool2d(x, 1) if spelling % 2 else x.mean([2, 3], keepdim=True)
        return x * (kit.F.hardsigmoid if fault == "gate" else kit.F.sigmoid)(s.mix(pooled))

    return kit.block(run, mix=kit.conv(damaged(weight(name, 8, 8, 1, 1), fault), bias(name)))


@block(("factors",))
def shuffle(kit, name, spelling, fault):
    factors = [4, 2] if fault else [2, 4]
    if spelling % 2:
        return kit.block(lambda s, x: kit.F.channel_shuffle(x, factors[0]))
    return kit.block(lambda s, x: kit.permute(x.reshape([2, *factors, 4, 6]), 0, 2, 1, 3, 4).reshape(SHAPE))


@block(("time axis",), ("gate order",))
def recurrent(kit, name, spelling, fault):
    kind, gates = ("LSTM", 4) if sum(name.encode()) % 2 else ("GRU", 3)
    transposing = bool(spelling % 2)
    time_first = transposing != (fault == "time axis")
    layer = getattr(kit.nn, kind)(
        8, 8, **{"time_major": time_first} if kit.is_paddle else {"batch_first": not time_first}
    )
    arrays = {f"weight_{part}_l0": weight(name + part, 8 * gates, 8) for part in ("ih", "hh")}
    arrays |= {f"bias_{part}_l0": bias(name + part, 8 * gates) for part in ("ih", "hh")}
    kit.load(layer, **{key: np.roll(w, 8, 0) if fault == "gate order" else w for key, w in arrays.items()})

    def run(s, x):
        if transposing:
            return image(kit, kit.permute(s.layer(kit.permute(tokens(kit, x), 1, 0, 2))[0], 1, 0, 2))
        return image(kit, s.layer(tokens(kit, x))[0])

    return kit.block(run, layer=layer)
