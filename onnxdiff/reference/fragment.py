"""The ONNX form of one call."""

from dataclasses import dataclass
from functools import cached_property

import onnx

OPSET = 18


@dataclass(frozen=True)
class Fragment:
    """A serialised model whose graph inputs and outputs are those of its call, in order and with static shapes."""

    data: bytes

    @cached_property
    def model(self) -> onnx.ModelProto:
        return onnx.load_from_string(self.data)
