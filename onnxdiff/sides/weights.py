"""Give a live model seeded weights before it runs. This runs where the model lives."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnxdiff.core.arrays import holds_sines, is_float, real, rms
from onnxdiff.core.converter import Converter, Operation, Tensor
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.layout import squeezed
from onnxdiff.core.nested import select
from onnxdiff.core.operations import label
from onnxdiff.recording.rerun import BaseListener
from onnxdiff.sides.local import LocalSide

_LARGEST_WINDOW = 16  # a longer last axis holds a stacked matrix's features
_NEAR_ONE = 2  # A layer's result may be this many times larger or smaller than 1.


def draw_weights(inputs: Inputs, side: LocalSide) -> None:
    """Weights like trained ones: a zero gain or a default statistic would hide what lies before it.

    So would values that grow from layer to layer. One run on these inputs scales the weights that let them.
    """
    converter, unsaved = side.converter, side.converter.unsaved(side.model)
    parameters, gains = converter.parameters(side.model), list[str]()
    padding = _padding_rows(side)

    def draw(name: str, scale: float = 1.0) -> None:
        traits, random = converter.traits(parameters[name]), np.random.default_rng(zlib.crc32(name.encode()))
        drawn = _drawn(random, _role(name), traits.shape) * scale
        if name in padding:
            drawn[padding[name]] = 0
        converter.assign(parameters[name], np.asarray(drawn, traits.dtype))

    for name, tensor in parameters.items():
        traits, role = converter.traits(tensor), _role(name)
        # The rest are tables that the model works out, such as rotary frequencies or a frozen embedding of sines.
        frozen = not traits.requires_grad and role in ("weight", "bias", "mean", "var", "variance")
        sines = frozen and len(traits.shape) == 2 and holds_sines(converter.to_array(tensor))
        learned = traits.requires_grad or (frozen and not sines)
        if learned and is_float(traits.dtype) and name not in unsaved:
            draw(name)
            if "bias" not in role and role not in ("mean", "var", "variance"):
                gains.append(name)
    scaler = _Scaler(converter, parameters, gains, draw)
    # A model that fails keeps the scales that were found so far. Its recorded run says what is wrong.
    with suppress(Exception, SystemExit):
        side.run_with(scaler, inputs)
    for name, scale in scaler.scales.items():  # The run has put the weights back.
        draw(name, scale)


def _padding_rows(side: LocalSide) -> dict[str, int]:
    """By table, the one row that holds zeros. Training leaves a padding row so, unless the table is tied."""
    converter, found = side.converter, {}
    layers, uses = converter.modules(side.model), Counter(map(id, converter.state(side.model).values()))
    for name, tensor in converter.parameters(side.model).items():
        is_table = label(type(layers.get(name.rpartition(".")[0])).__name__) == "embedding"
        if is_table and uses[id(tensor)] == 1 and len(converter.traits(tensor).shape) == 2:
            rows = np.flatnonzero(~converter.to_array(tensor).any(axis=1))
            if len(rows) == 1:
                found[name] = int(rows[0])
    return found


class _Scaler(BaseListener):
    """Where a call first applies a weight to data, scales that weight so that the result is near 1, and calls again."""

    def __init__(
        self,
        converter: Converter,
        parameters: Mapping[str, Tensor],
        names: list[str],
        draw: Callable[[str, float], None],
    ) -> None:
        self._converter, self._draw = converter, draw
        # By storage, so that a slice or a transpose of a weight counts as that weight.
        self._stored = {converter.traits(tensor).storage for tensor in parameters.values()}
        self._waiting = {converter.traits(parameters[name]).storage: name for name in names}
        self.scales: dict[str, float] = {}

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        with self.paused():
            result, traits = proceed(), [self._converter.traits(operand) for operand in operands]
            if not any(is_float(each.dtype) and each.storage not in self._stored for each in traits):
                return result
            names = [self._waiting.pop(each.storage) for each in traits if each.storage in self._waiting]
            if len(names) != 1 or any(result is operand for operand in operands):
                return result
            size = self._size(result)
            if not size or 1 / _NEAR_ONE <= size <= _NEAR_ONE:
                return result
            # A power of two is exact in every dtype, and the same on machines that round differently.
            scale = 2.0 ** -round(np.log2(size))
            self._draw(names[0], scale)
            if 1 / _NEAR_ONE <= self._size(scaled := proceed()) <= _NEAR_ONE:
                self.scales[names[0]] = scale
                return scaled
            self._draw(names[0], 1.0)  # The result does not follow this weight, as in a sum.
            return result

    def _size(self, result: Any) -> float:
        tensors = select(result, self._converter.is_tensor)
        return rms(real(self._converter.to_array(tensors[0]))) if tensors else 0.0


def _role(name: str) -> str:
    return name.rpartition(".")[2].strip("_").removeprefix("running_")


def _drawn(random: np.random.Generator, role: str, shape: tuple[int, ...]) -> np.ndarray:
    if "bias" in role or role == "mean":
        return random.normal(0, 0.1, shape)
    if len(squeezed(shape)) <= 1 and (len(shape) <= 1 or role != "weight"):
        return random.uniform(0.6, 1.4, shape)
    is_kernel = len(shape) > 3 or (len(shape) == 3 and shape[-1] <= _LARGEST_WINDOW)
    # The frameworks store a matrix either way round, so both of its sizes count.
    fan_in = np.prod(shape[1:]) if is_kernel else sum(shape[-2:]) / 2
    return random.standard_normal(shape, np.float32) * np.float32(max(fan_in, 1) ** -0.5)
