"""A fragment in float64, with a running bound on the error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from onnxdiff.core import protos
from onnxdiff.core.arrays import is_float
from onnxdiff.core.fragment import MOVERS, Fragment
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference import formats
from onnxdiff.reference.arithmetic import Arithmetic, constant
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.estimate import estimate
from onnxdiff.reference.folding import RANDOM
from onnxdiff.reference.rules import RULES
from onnxdiff.reference.rules.movement import MOVES
from onnxdiff.reference.rules.step import Factor, NoRule, Step, unchanged

_FIRST_OPSET_WITH_RULES = 13
_TAKE_HUGE_OPERANDS = MOVERS | {"MatMul", "Gemm", "Shape"}
_MALFORMED = (ValueError, LookupError, TypeError, ArithmeticError)


def evaluate(
    fragment: Fragment,
    inputs: Sequence[Bounded],
    *,
    native: bool,
    factor: Factor = unchanged,
    estimates: bool = True,
) -> tuple[Bounded, ...]:
    """The fragment's outputs, or `NotEvaluable`.

    With `native`, the bounds cover whatever an honest kernel gives in the declared dtypes. Without, they cover only
    constants and weights that were rounded, which is all that can part two float64 evaluations of one function.
    `factor` is applied to both operands of each convolution and matrix product. A node that has no rule runs in its
    declared dtype, and is refused without `estimates`.
    """
    fragment.check_shapes([operand.shape for operand in inputs])
    graph = fragment.model.graph
    with np.errstate(all="ignore"):
        scope = _Scope(fragment, native, factor, estimates)
        for value, operand, (_, dtype) in zip(graph.input, inputs, fragment.inputs, strict=True):
            if is_float(dtype) != is_float(operand.value.dtype):
                raise NotEvaluable(f"the fragment takes {dtype}, not {operand.value.dtype}")
            scope.values[value.name], scope.dtypes[value.name] = operand, dtype
        return tuple(_in_range(scope.values[name], scope.dtypes[name]) for name in scope.run(graph, release=True))


def move(fragment: Fragment, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Apply a fragment that `moves_only` to arrays of any dtype. The results may be views of them."""
    if not fragment.moves_only:
        raise NotEvaluable("the fragment does more than move elements")
    fragment.check_shapes([np.shape(array) for array in inputs])
    graph, scope = fragment.model.graph, _Scope(fragment, False, unchanged)
    for value, array, (_, dtype) in zip(graph.input, inputs, fragment.inputs, strict=True):
        scope.values[value.name], scope.dtypes[value.name] = Bounded(np.asarray(array)), dtype
    return tuple(scope.values[name].value for name in scope.run(graph, release=True))


class _Scope:
    """The values computed so far, and the dtypes that the graph declares for them."""

    def __init__(self, fragment: Fragment, native: bool, factor: Factor, estimates: bool = True) -> None:
        self.fragment, self.native, self.factor, self.estimates = fragment, native, factor, estimates
        self.values: dict[str, Any] = {}
        self.dtypes: dict[str, str] = {}

    def run(self, graph: onnx.GraphProto, *, release: bool) -> list[str]:
        for tensor in graph.initializer:
            self._store_constant(tensor.name, protos.to_array(tensor))
        results = [value.name for value in graph.output]
        last_use = {name: index for index, node in enumerate(graph.node) for name in protos.names_read(node)}
        for index, node in enumerate(graph.node):
            try:
                self._node(node)
            except _MALFORMED as error:
                raise NotEvaluable(f"{node.op_type} cannot be evaluated: {error}") from error
            for name in set(node.input) - set(results):
                if release and last_use.get(name) == index:
                    del self.values[name]
        return results

    def _store_constant(self, name: str, array: np.ndarray) -> None:
        self.values[name] = constant(array, array.dtype.name) if is_float(array.dtype) else Bounded(array)
        self.dtypes[name] = array.dtype.name

    def _node(self, node: onnx.NodeProto) -> None:
        op, given = node.op_type, protos.attributes(node)
        if op in RANDOM or (op == "Dropout" and len(node.input) > 2 and self.values[node.input[2]].value):
            raise NotEvaluable("it draws random numbers")
        if op == "Constant" and "value" in given:
            return self._store_constant(node.output[0], given["value"])
        if op == "If" and not self.values[node.input[0]].radius.any():
            branch = given["then_branch" if self.values[node.input[0]].value.item() else "else_branch"]
            for name, source in zip(node.output, self.run(branch, release=False), strict=True):
                self.values[name], self.dtypes[name] = self.values[source], self.dtypes[source]
            return None
        try:
            self._by_rule(node, given)
        except NoRule:
            if not self.estimates:
                raise NotEvaluable(f"{op} has no rule in float64") from None
            operands = {name: self.values[name] for name in protos.names_read(node) if name in self.values}
            results = estimate(node, self.fragment.model.opset_import, operands, self.dtypes)
            for name, (result, dtype) in zip(filter(None, node.output), results, strict=True):
                self.values[name], self.dtypes[name] = result, dtype
        return None

    def _by_rule(self, node: onnx.NodeProto, given: dict[str, Any]) -> None:
        op = node.op_type
        if op == "CastLike":
            op, given = "Cast", {"to": protos.element_type(self.dtypes[node.input[1]])}
        if node.domain or op not in RULES or self.fragment.opset < _FIRST_OPSET_WITH_RULES:
            raise NoRule
        declared = [self.dtypes[name] for name in node.input if name]
        if any(dtype.startswith("complex") for dtype in declared):
            raise NotEvaluable("there are no error bounds for complex numbers")
        dtype = next(filter(is_float, declared), "float32")
        if op == "Cast":
            dtype = protos.numpy_type(given["to"]).name
        elif op == "ConstantOfShape" and "value" in given:
            dtype = given["value"].dtype.name
        operands = [self.values[name] if name else None for name in node.input]
        if op not in _TAKE_HUGE_OPERANDS:
            operands = [x.widened() if isinstance(x, Bounded) else x for x in operands]
        arithmetic = Arithmetic(dtype if is_float(dtype) else "float32", self.native)
        results = RULES[op](Step(op, operands, given, len(node.output), arithmetic, self.factor))
        for name, result in zip(node.output, results if isinstance(results, tuple) else (results,), strict=False):
            if op in MOVES:
                self.values[name], self.dtypes[name] = result, declared[0]
            else:
                self.values[name] = _tidied(result)
                self.dtypes[name] = dtype if is_float(result.value.dtype) else result.value.dtype.name


def _tidied(x: Bounded) -> Bounded:
    value = np.asarray(x.value)
    if x.error is None or not np.any(x.error):
        return Bounded(value).widened()
    return Bounded(value, np.broadcast_to(x.error, value.shape))


def _in_range(x: Any, dtype: str) -> Bounded:
    """Overflow and underflow as the dtype would. A result that may or may not overflow stays finite."""
    if not isinstance(x, Bounded):
        raise NotEvaluable("a result is not a tensor")
    if x.value.dtype != np.float64:
        return exact(x.value) if x.error is None else x.widened()
    size = np.abs(x.value)
    over, under = size > formats.largest(dtype), (size < formats.smallest(dtype) / 2) & (size > 0)
    if not (over.any() or under.any()):
        return x
    over &= size - x.radius > formats.largest(dtype)
    value = np.where(over, np.copysign(np.inf, x.value), np.where(under, 0.0, x.value))
    return Bounded(value, None if x.error is None else np.where(over, 0.0, x.error))
