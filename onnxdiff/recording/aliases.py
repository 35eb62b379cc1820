"""What a write to one tensor does to another that shares its memory, worked out from strides and offsets."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxdiff.core.capture import Arguments
from onnxdiff.core.converter import Traits
from onnxdiff.core.fragment import OPSET
from onnxdiff.errors import NotEvaluable

_IR_VERSION = 10


@dataclass(frozen=True)
class AliasWrite:
    """A function of two values: the target before the write, and its alias after it."""

    target: Traits
    alias: Traits

    def sources(self) -> np.ndarray:
        """For each element of the target, its position in the two values flattened and joined."""
        target, alias = _addresses(self.target), _addresses(self.alias).ravel()
        lowest = min(target.min(), alias.min())
        written = np.full(max(target.max(), alias.max()) - lowest + 1, -1)
        written[alias - lowest] = np.arange(alias.size) + target.size
        found = written[target - lowest]
        return np.where(found < 0, np.arange(target.size).reshape(target.shape), found)

    def overlaps(self) -> bool:
        first, second = self.target, self.alias
        if (first.device, first.storage, first.dtype) != (second.device, second.storage, second.dtype):
            return False
        return 0 not in first.shape + second.shape and bool((self.sources() >= prod(first.shape)).any())

    def __call__(
        self, inputs: Sequence[np.ndarray], overrides: Arguments | None = None, contiguous: bool = False
    ) -> tuple[np.ndarray, ...]:
        if overrides or [each.shape for each in inputs] != [self.target.shape, self.alias.shape]:
            raise NotEvaluable("a write through a view has no arguments, and holds only for the recorded shapes")
        return (np.asarray(np.concatenate([each.ravel() for each in inputs])[self.sources()]),)

    def model(self) -> onnx.ModelProto:
        sources, size = self.sources(), prod(self.target.shape)
        if size == prod(self.alias.shape) and np.array_equal(sources.ravel(), np.arange(size, 2 * size)):
            constants = {"shape": np.array(self.target.shape, np.int64)}
            nodes = [helper.make_node("Reshape", ["alias", "shape"], ["after"])]
        else:
            constants = {"flat": np.array([-1], np.int64), "sources": sources.astype(np.int64)}
            nodes = [
                helper.make_node("Reshape", ["before", "flat"], ["flat_before"]),
                helper.make_node("Reshape", ["alias", "flat"], ["flat_alias"]),
                helper.make_node("Concat", ["flat_before", "flat_alias"], ["joined"], axis=0),
                helper.make_node("Gather", ["joined", "sources"], ["after"], axis=0),
            ]
        dtype = self.target.dtype
        element = onnx.TensorProto.BFLOAT16 if dtype == "bfloat16" else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        before, alias, after = (
            helper.make_tensor_value_info(name, element, traits.shape)
            for name, traits in (("before", self.target), ("alias", self.alias), ("after", self.target))
        )
        initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
        graph = helper.make_graph(nodes, "alias_write", [before, alias], [after], initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=_IR_VERSION)


def _addresses(traits: Traits) -> np.ndarray:
    steps = np.indices(traits.shape, sparse=True)
    return np.asarray(traits.offset + sum(step * stride for step, stride in zip(steps, traits.strides, strict=True)))
