"""The kinds of change. Each takes a call, and gives a change to it, or None where it has none of that kind.

Some changes leave the function as it was, such as the swapped operands of a sum. Those test for false alarms.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from mutation.planting import Function, Site, call_replaced, is_float, weight_replaced

ARITHMETIC = ("add", "sub", "mul", "div", "maximum", "minimum")
INTERCHANGEABLE = (
    (F, ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish", "softplus")),
    (F, ("sigmoid", "hardsigmoid", "tanh", "hardtanh", "softsign")),
    (F, ("softmax", "log_softmax", "softmin")),
    (F, ("adaptive_avg_pool2d", "adaptive_max_pool2d")),
    (torch, ("sin", "cos", "erf", "neg", "abs")),
    (torch, ("sqrt", "rsqrt", "reciprocal")),
    (torch, ("mean", "sum", "amax", "var", "std")),
    (torch, ARITHMETIC),
)
# Arguments that calls leave at their defaults, so that there is no value to alter.
UNWRITTEN = {
    "gelu": [{"approximate": "tanh"}, {"approximate": "none"}],
    "scaled_dot_product_attention": [{"scale": 0.3}, {"is_causal": True}],
    "avg_pool2d": [{"divisor_override": 8}],
    "pad": [{"mode": "replicate"}, {"value": 0.01}],
    "add": [{"alpha": 0.99}],
}
# The same function in other words. One that lacks an argument of the call fails, and is drawn again.
RESPELLINGS: dict[str, Function] = {
    "relu": lambda x, inplace=False: torch.where(x > 0, x, 0),
    "silu": lambda x, inplace=False: x / (1 + torch.exp(-x)),
    "gelu": lambda x, approximate="none": x * (1 + torch.erf(x * 0.5**0.5)) / 2,
    "hardswish": lambda x, inplace=False: x * (x + 3).clamp(0, 6) / 6,
    "tanh": lambda x: 2 * torch.sigmoid(2 * x) - 1,
    "sigmoid": lambda x: (1 + torch.tanh(x / 2)) / 2,
    "softmax": lambda x, dim, **_: (x - x.logsumexp(dim, keepdim=True)).exp(),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "add": lambda x, y: x - (-y),
    "sub": lambda x, y: -y + x,
    "div": lambda x, y: x * (1 / y),
    "matmul": lambda x, y: (x.unsqueeze(-1) * y.unsqueeze(-3)).sum(-2),
    "linear": lambda x, w, b=None: torch.einsum("...i,oi->...o", x, w) + (0 if b is None else b),
    "conv2d": lambda x, *args: torch.cat([F.conv2d(sample, *args) for sample in x.split(1)]),
}


@dataclass(frozen=True)
class Change:
    text: str
    plant: Callable[[torch.nn.Module], AbstractContextManager]


def pick(random: Generator, options: Sequence[Any]) -> Any:
    return options[random.integers(len(options))]


def _size(random: Generator) -> float:
    return float(f"{10 ** random.uniform(-4, 0):.2g}")


def _instead(site: Site, text: str, replacement: Function) -> Change:
    return Change(text, lambda model: call_replaced(model, site, replacement))


def _with_leaf(site: Site, index: int, value: Any) -> Change:
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        args, kwargs = tree_unflatten([*leaves[:index], value, *leaves[index + 1 :]], structure)
        return site.function(*args, **kwargs)

    return _instead(site, f"value {index}, {tree_leaves((site.args, site.kwargs))[index]}, becomes {value}", call)


def argument(site: Site, random: Generator, model: torch.nn.Module) -> Change | None:
    if site.name == "lstm":  # Its kernel checks no sizes, and under other arguments writes past its tensors.
        return None
    # Train mode would make the model random, or have it write its buffers.
    kwargs = {key: None if key in ("training", "inplace", "dropout_p") else x for key, x in site.kwargs.items()}
    options = [
        _instead(site, str(more), lambda *args, more=more, **kwargs: site.function(*args, **kwargs | more))
        for more in UNWRITTEN.get(site.name, ())
    ]
    for index, value in enumerate(tree_leaves((site.args, kwargs)) if site.name not in ARITHMETIC else ()):
        if isinstance(value, bool):
            options.append(_with_leaf(site, index, not value))
        elif isinstance(value, int):
            options.append(_with_leaf(site, index, value + pick(random, (-1, 1))))
        elif isinstance(value, float) and value:
            options.append(_with_leaf(site, index, value * pick(random, (0.1, 0.5, 10, 100))))
    return pick(random, options) if options else None


def operator(site: Site, random: Generator, model: torch.nn.Module) -> Change | None:
    for owner, names in INTERCHANGEABLE:
        if site.name in names:
            name = pick(random, [name for name in names if name != site.name])
            other, kept = getattr(owner, name), ("dim", "keepdim")
            return _instead(
                site,
                f"becomes {name}",
                lambda *args, other=other, kept=kept, **kwargs: other(
                    *args, **{k: kwargs[k] for k in kept if k in kwargs}
                ),
            )
    return None


def dropped(site: Site, random: Generator, model: torch.nn.Module) -> Change | None:
    operands = [
        i for i, x in enumerate(site.args) if is_float(x) and is_float(site.result) and x.shape == site.result.shape
    ]
    if not operands:
        return None
    kept = pick(random, operands)
    return _instead(site, f"dropped for its operand {kept}", lambda *args, **kwargs: args[kept])


def swapped(site: Site, random: Generator, model: torch.nn.Module) -> Change | None:
    if site.name == "cat":
        return _instead(site, "parts reversed", lambda parts, *args, **kwargs: torch.cat(parts[::-1], *args, **kwargs))
    operands = [i for i, x in enumerate(site.args) if is_float(x)]
    if len(operands) < 2:
        return None
    first, second = random.choice(operands, 2, replace=False)
    function = getattr(torch, site.name) if site.name in ARITHMETIC else site.function  # not in place

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*(args[{first: second, second: first}.get(i, i)] for i in range(len(args))), **kwargs)

    return _instead(site, f"operands {first} and {second} swapped", call)


def weight(site: Site, random: Generator, model: torch.nn.Module) -> Change | None:
    read = {id(x) for x in tree_leaves((site.args, site.kwargs)) if is_float(x)}
    weights = [(name, x.detach()) for name, x in model.state_dict(keep_vars=True).items() if id(x) in read]
    if not weights:
        return None
    name, w = pick(random, weights)
    nudged, size = w.clone(), _size(random)
    nudged.view(-1)[random.integers(w.numel())] += size
    options = {
        f"one element up by {size}": nudged,
        f"scaled by {1 + size:g}": w * (1 + size),
        "rounded to float16": w.half().float(),
        "flipped": w.flip(-1),
        "rolled": w.roll(1, 0),
        "reshaped, not transposed": w.transpose(0, min(1, w.ndim - 1)).reshape(w.shape).clone(),
    }
    how = pick(random, list(options))
    return Change(f"{name} {how}", lambda model: weight_replaced(model, name, options[how]))


def constant(site: Site, random: Generator, model: torch.nn.Module) -> Change | None:
    size, leaves = _size(random), tree_leaves((site.args, site.kwargs))
    numbers = [i for i, x in enumerate(leaves) if type(x) in (int, float)]
    if numbers and site.name in (*ARITHMETIC, "pow", "rsub"):
        return _with_leaf(site, numbers[0], leaves[numbers[0]] * (1 + size))
    if not is_float(site.result):
        return None
    if random.random() < 0.5:
        return _instead(
            site, f"times {1 + size:g}", lambda *args, **kwargs: site.function(*args, **kwargs) * (1 + size)
        )
    return _instead(site, f"plus {size}", lambda *args, **kwargs: site.function(*args, **kwargs) + size)


def dtype(site: Site, random: Generator, model: torch.nn.Module) -> Change | None:
    other = pick(random, (torch.float16, torch.bfloat16, torch.float64))
    if not is_float(site.result):
        return None

    def computed(*args: Any, **kwargs: Any) -> Any:
        own = next(filter(is_float, tree_leaves((args, kwargs)))).dtype
        args, kwargs = tree_map(lambda x: x.to(other) if is_float(x) else x, (args, kwargs))
        return site.function(*args, **kwargs).to(own)

    def rounded(*args: Any, **kwargs: Any) -> Any:
        result = site.function(*args, **kwargs)
        return result.to(other).to(result.dtype)

    if other == torch.float64 or random.random() < 0.5:
        return _instead(site, f"computed in {other}", computed)
    return _instead(site, f"rounded to {other}", rounded)


def respelled(site: Site, random: Generator, model: torch.nn.Module) -> Change | None:
    if site.name not in RESPELLINGS:
        return None
    return _instead(site, "respelled", RESPELLINGS[site.name])


KINDS = (argument, operator, dropped, swapped, weight, constant, dtype)
