"""Find a model's weights among a checkpoint's tensors.

A set of weights is what lies under one prefix of the dotted keys, such as `state_dict.model.`. The prefix that gives
the most wanted names is taken. If another gives most of them too, or holds a running average, the user must choose.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnxdiff.core.text import counted, listed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.storage.checkpoint_names import AVERAGED, TRAINING_STATE
from onnxdiff.storage.lazy import LazyTensor

_TOP_LEVEL = "."
# Parallel training, compiling and recomputing each wrap a layer, at any depth.
_WRAPPER = re.compile(r"(?<![^.])(module|_layers|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")

Tensors = Mapping[str, LazyTensor]
Naming = Callable[[str], str | None]
"""For a key without its prefix, the wanted name that it stands for, if any."""
_Keys = dict[str, str]
"""For each wanted name, the checkpoint's key."""


@dataclass(frozen=True)
class WeightSet:
    tensors: Tensors
    """By wanted name. The other tensors under the prefix keep their keys."""
    remark: str = ""
    """Names the tensors outside the prefix, if any."""


def unwrapped(key: str) -> str:
    """The key without the names that wrappers add, such as `module.`."""
    return _WRAPPER.sub("", key)


def has_key(tensors: Tensors, key: str) -> bool:
    """Whether `--checkpoint-key` names anything here."""
    return any(_lies_in(name, key) for name in tensors)


def weight_set(path: Path, tensors: Tensors, naming: Naming, key: str | None = None) -> WeightSet:
    """The one set of weights in the tensors of `path`, or the one that `key` names. Where no name fits, all of them."""
    if key and not has_key(tensors, key):
        tops = list(dict.fromkeys(name.partition(".")[0] for name in tensors))
        raise OnnxdiffError(f"{path} has no tensors under {key}. It has {listed(tops)}. Check --checkpoint-key.")
    offered = {name: tensor for name, tensor in tensors.items() if not key or _lies_in(name, key)}
    sets = _sets(offered, naming)
    if not sets:
        return WeightSet(offered)

    def fit(prefix: str) -> tuple[int, int, int]:
        exact = sum(key == prefix + name for name, key in sets[prefix].items())
        return len(sets[prefix]), exact, -len(prefix)

    best = max(sets, key=fit)
    choices = [best, *_rivals(offered, sets, best)]
    choices = [prefix for prefix in choices if _shown(prefix) == key and prefix in sets] or choices
    if len(choices) > 1:
        raise OnnxdiffError(
            f"{path} holds {len(choices)} sets of weights: {listed([repr(_shown(x)) for x in choices])}. "
            f"Choose one, as with --checkpoint-key {_shown(best)}"
        )
    return _taken(tensors, choices[0], sets[choices[0]])


def _lies_in(name: str, key: str) -> bool:
    return key == _TOP_LEVEL or f".{key}." in f".{name}"


def _shown(prefix: str) -> str:
    return prefix.removesuffix(".") or _TOP_LEVEL


def _prefixes(key: str) -> list[str]:
    return ["", *(key[: dot.end()] for dot in re.finditer(r"\.", key))]


def _sets(tensors: Tensors, naming: Naming) -> dict[str, _Keys]:
    sets: dict[str, _Keys] = defaultdict(dict)
    for key in tensors:
        for prefix in _prefixes(key):
            name = naming(key.removeprefix(prefix))
            # Of two keys for one name, the exact one is taken, and the other is left to be a rival.
            if name and (name not in sets[prefix] or key == prefix + name):
                sets[prefix][name] = key
    return dict(sets)


def _rivals(tensors: Tensors, sets: Mapping[str, _Keys], best: str) -> list[str]:
    rivals, taken = [], set(sets[best].values())
    for prefix in sorted(sets, key=len):
        free = set(sets[prefix].values()) - taken
        if len(free) > len(sets[best]) / 2:
            rivals.append(prefix)
            taken |= free
    # An average may be a plain list, or have keys of its own making. Then only its name and shapes tell.
    shapes = {tensors[key].shape for key in sets[best].values()} - {()}
    for key, tensor in tensors.items():
        if key not in taken and tensor.shape in shapes:
            average = next(filter(AVERAGED.search, _prefixes(key)), None)
            if average and not any(prefix.startswith(average) for prefix in (best, *rivals)):
                rivals.append(average)
    return rivals


def _taken(tensors: Tensors, prefix: str, keys: _Keys) -> WeightSet:
    names = {key: name for name, key in keys.items()}
    inside, outside = {}, []
    for key, tensor in tensors.items():
        if key in names:
            inside[names[key]] = tensor
        elif TRAINING_STATE.search(key.partition(".")[0]) and "." in key:
            continue
        elif key.startswith(prefix) and not AVERAGED.search(key.removeprefix(prefix).partition(".")[0]):
            inside[key.removeprefix(prefix)] = tensor
        else:
            outside.append(key)
    if not outside:
        return WeightSet(inside)
    left = f"{counted(len(outside), 'other tensor')}: {listed(outside, 3)}"
    return WeightSet(inside, f"The weights are those under {_shown(prefix)!r}, which leaves out {left}.")
