"""Load a checkpoint into a live model, by key. This runs where the model lives."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxdiff.core.arrays import holds_sines, is_float, same_bits
from onnxdiff.core.converter import Tensor
from onnxdiff.core.layout import squeezed
from onnxdiff.core.text import counted, listed
from onnxdiff.errors import OnnxdiffError, short_reason
from onnxdiff.sides.local import LocalSide
from onnxdiff.storage.checkpoint_names import is_pretrained
from onnxdiff.storage.checkpoints import open_checkpoint
from onnxdiff.storage.lazy import LazyTensor
from onnxdiff.storage.weight_sets import Tensors, WeightSet, unwrapped, weight_set

_OTHER_LAYOUT = "For a checkpoint of the other framework, load it into the other side and pass --sync-weights."


@dataclass(frozen=True)
class Loaded:
    remarks: list[str]
    """A sentence each for the missing keys, the unexpected ones, and the rest of the file."""
    untrained: list[str]
    """The trained weights that got no value."""


def load_checkpoint(path: Path, key: str | None, side: LocalSide) -> Loaded:
    """`key` chooses among several sets of weights. Where this raises, the model is unchanged."""
    converter, state = side.converter, _state(side)
    found = _weight_set(path, key, state, side)
    checkpoint, unused = _as_the_library_loads(path, found.tensors, state, side)
    targets = {name: state[name] for name in checkpoint if name in state}
    if not targets:
        raise OnnxdiffError(
            f"No key of {path} is a weight of the model. The file has {listed([*found.tensors], 3) or 'none'}, "
            f"and the model {listed([*state], 3) or 'none'}. {_OTHER_LAYOUT}"
        )
    _check_fit(path, checkpoint, targets, side)
    _check_values(path, checkpoint, targets)
    for name, tensor in targets.items():
        traits = converter.traits(tensor)
        converter.assign(tensor, np.asarray(checkpoint[name].read(), traits.dtype).reshape(traits.shape))
    missing = _missing(targets, side)
    unexpected = [*unused, *(name for name in checkpoint if name not in targets)]
    odd_keys = {
        f"lacks {counted(len(missing), 'key')}, left as the model built them": missing,
        f"has {counted(len(unexpected), 'unexpected key')}, not loaded": unexpected,
    }
    remarks = [f"{path.name} {words}: {listed(keys, 20)}." for words, keys in odd_keys.items() if keys]
    if found.remark:
        remarks.append(f"{path.name}: {found.remark}")
    return Loaded(remarks, [name for name in missing if _is_trained(state[name], side)])


def _state(side: LocalSide) -> dict[str, Tensor]:
    """The model's tensors under every name, of which a tied one has several."""
    parameters = side.converter.parameters(side.model)
    known = {id(tensor) for tensor in parameters.values()}
    return {**parameters, **{key: x for key, x in side.converter.state(side.model).items() if id(x) in known}}


def _weight_set(path: Path, key: str | None, state: Mapping[str, Tensor], side: LocalSide) -> WeightSet:
    tensors, names = open_checkpoint(path), {unwrapped(name): name for name in state}

    def naming(name: str) -> str | None:
        return name if name in state else names.get(unwrapped(name))

    # A library knows the prefixes of its own folders. Few of their keys may fit as they are, and those by chance.
    if not key and is_pretrained(path) and side.converter.library_model(side.model):
        return WeightSet({naming(name) or name: tensor for name, tensor in tensors.items()})
    return weight_set(path, tensors, naming, key)


def _missing(targets: Mapping[str, Tensor], side: LocalSide) -> list[str]:
    loaded, unsaved = {id(tensor) for tensor in targets.values()}, side.converter.unsaved(side.model)
    parameters = side.converter.parameters(side.model)
    return [name for name, tensor in parameters.items() if id(tensor) not in loaded and name not in unsaved]


def _is_trained(tensor: Tensor, side: LocalSide) -> bool:
    """A frozen weight or a buffer may have been trained too. Only integers and tables of sines are taken as built."""
    traits = side.converter.traits(tensor)
    if traits.requires_grad or not is_float(traits.dtype):
        return traits.requires_grad
    return not holds_sines(side.converter.to_array(tensor))


def _as_the_library_loads(
    path: Path, checkpoint: Tensors, state: Mapping[str, Tensor], side: LocalSide
) -> tuple[Tensors, list[str]]:
    """The tensors by the model's keys, and the keys that its library has no use for.

    The library holds a second copy of the weights, so it is asked only where the keys may not tell all.
    """
    library = side.converter.library_model(side.model)
    if library is None:
        return checkpoint, []
    prefix, fitting = library.prefix, {name: state[name] for name in checkpoint if name in state}
    lacks = any(name.startswith(prefix) and _is_trained(state[name], side) for name in _missing(fitting, side))
    rearranged = is_pretrained(path) and None in library.stored_keys().values()
    if not (lacks or rearranged):
        return checkpoint, []
    wrappers = {name: checkpoint[name] for name in fitting if not name.startswith(prefix)}
    stored = {name: tensor.read for name, tensor in checkpoint.items() if name not in wrappers}
    # A file of the wrapper has its prefix, and a folder of the library's model does not.
    if len(fitting) > len(wrappers):
        stored = {name.removeprefix(prefix): read for name, read in stored.items()}
    try:
        arrays, unused = library.as_loaded(stored)
    except (OnnxdiffError, MemoryError):
        raise
    except Exception as error:
        raise OnnxdiffError(
            f"The model's from_pretrained cannot load {path} ({short_reason(error)}). "
            "Check that the model is built with this checkpoint's config."
        ) from error
    return wrappers | {prefix + name: LazyTensor.of(array) for name, array in arrays.items()}, unused


def _check_fit(path: Path, checkpoint: Tensors, targets: Mapping[str, Tensor], side: LocalSide) -> None:
    misfits = []
    for name, tensor in targets.items():
        given, wanted = checkpoint[name], side.converter.traits(tensor)
        if given.shape != wanted.shape and (squeezed(given.shape) or squeezed(wanted.shape)):
            misfits.append(f"{name} is {list(given.shape)} for {list(wanted.shape)}")
        if np.dtype(wanted.dtype).kind not in "iub" and given.dtype.kind in "iu":
            raise OnnxdiffError(
                f"{path} holds {name} as {given.dtype}, and the model as {wanted.dtype}. "
                "Save quantised or 8-bit weights as floats first."
            )
    if misfits:
        raise OnnxdiffError(f"{path} does not fit the model: {listed(misfits, 3, '; ')}. {_OTHER_LAYOUT}")


def _check_values(path: Path, checkpoint: Tensors, targets: Mapping[str, Tensor]) -> None:
    """Damage shows only on reading, so everything is read once before the model is touched."""
    first_names: dict[int, str] = {}
    for name, tensor in targets.items():
        array, first = checkpoint[name].read(), first_names.setdefault(id(tensor), name)
        if first != name and not same_bits(array, checkpoint[first].read()):
            raise OnnxdiffError(f"{first} and {name} differ in {path}, and the model ties them. Build it untied.")
