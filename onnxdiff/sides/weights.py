"""Give a live model seeded weights before it runs. This runs where the model lives."""

import zlib

import numpy as np

from onnxdiff.core.arrays import holds_sines, is_float
from onnxdiff.core.layout import squeezed
from onnxdiff.sides.local import LocalSide

_LARGEST_WINDOW = 16  # a longer last axis holds a stacked matrix's features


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
