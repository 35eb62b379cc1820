"""Give a live model other weights before it runs: a checkpoint's, or seeded ones. Both run where the model lives."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.arrays import holds_sines, is_float
from onnxdiff.core.layout import squeezed
from onnxdiff.core.text import counted, listed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.local import LocalSide
from onnxdiff.storage.checkpoints import open_checkpoint

_OTHER_LAYOUT = "For a checkpoint of the other framework, load it into the other side and pass --sync-weights."
_LARGEST_WINDOW = 16  # a longer last axis holds a stacked matrix's features


def load_checkpoint(path: Path, side: LocalSide) -> list[str]:
    """Load it by name, and give a sentence each for the missing and the unexpected keys."""
    converter, checkpoint = side.converter, open_checkpoint(path)
    parameters, layers = converter.parameters(side.model), converter.modules(side.model)

    def tensor_for(key: str) -> Any:
        """A tied weight has more names than the one that it is listed under."""
        layer, _, name = key.rpartition(".")
        return parameters[key] if key in parameters else getattr(layers.get(layer), name, None)

    known = {id(tensor) for tensor in parameters.values()}
    targets = {key: tensor for key in checkpoint if id(tensor := tensor_for(key)) in known}
    if not targets:
        raise OnnxdiffError(
            f"No key of {path} is a weight of the model. The file has {listed([*checkpoint], 3) or 'none'}, "
            f"and the model {listed([*parameters], 3) or 'none'}. {_OTHER_LAYOUT}"
        )
    misfits = [
        f"{key} is {list(shape)} for {list(wanted)}"
        for key, tensor in targets.items()
        if (shape := checkpoint[key].shape) != (wanted := converter.traits(tensor).shape)
        if squeezed(shape) or squeezed(wanted)
    ]
    if misfits:
        raise OnnxdiffError(f"{path} does not fit the model: {listed(misfits, 3, '; ')}. {_OTHER_LAYOUT}")
    for key, tensor in targets.items():
        traits = converter.traits(tensor)
        converter.assign(tensor, np.asarray(checkpoint[key].read(), traits.dtype).reshape(traits.shape))
    loaded, unsaved = {id(tensor) for tensor in targets.values()}, converter.unsaved(side.model)
    missing = [name for name, tensor in parameters.items() if id(tensor) not in loaded and name not in unsaved]
    unexpected = [key for key in checkpoint if key not in targets]
    remarks = {
        f"lacks {counted(len(missing), 'key')}, left as the model built them": missing,
        f"has {counted(len(unexpected), 'unexpected key')}, not loaded": unexpected,
    }
    return [f"{path.name} {words}: {listed(keys, 20)}." for words, keys in remarks.items() if keys]


def draw_weights(side: LocalSide) -> None:
    """Weights like trained ones: a zero gain or a default statistic would hide what lies before it."""
    converter, unsaved = side.converter, side.converter.unsaved(side.model)
    for name, tensor in converter.parameters(side.model).items():
        traits, role = converter.traits(tensor), name.rpartition(".")[2].strip("_").removeprefix("running_")
        # The rest are tables that the model works out, such as rotary frequencies or a frozen embedding of sines.
        frozen = not traits.requires_grad and role in ("weight", "bias", "mean", "var", "variance")
        sines = frozen and len(traits.shape) == 2 and holds_sines(converter.to_array(tensor))
        learned = traits.requires_grad or (frozen and not sines)
        if learned and is_float(traits.dtype) and name not in unsaved:
            random = np.random.default_rng(zlib.crc32(name.encode()))
            converter.assign(tensor, np.asarray(_drawn(random, role, traits.shape), traits.dtype))


def _drawn(random: np.random.Generator, role: str, shape: tuple[int, ...]) -> np.ndarray:
    if "bias" in role or role == "mean":
        return random.normal(0, 0.1, shape)
    if len(squeezed(shape)) <= 1 and (len(shape) <= 1 or role != "weight"):
        return random.uniform(0.6, 1.4, shape)
    is_kernel = len(shape) > 3 or (len(shape) == 3 and shape[-1] <= _LARGEST_WINDOW)
    # The frameworks store a matrix either way round, so both of its sizes count.
    fan_in = np.prod(shape[1:]) if is_kernel else sum(shape[-2:]) / 2
    return random.standard_normal(shape, np.float32) * np.float32(max(fan_in, 1) ** -0.5)
