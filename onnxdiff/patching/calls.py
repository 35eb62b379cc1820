"""Find a recorded call in the source, and write a call of the port's framework."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import libcst as cst

from onnxdiff.core.arguments import same_argument, spelling_of
from onnxdiff.core.operations import is_layer, label, short_name
from onnxdiff.core.place import Place
from onnxdiff.patching.bindings import Bindings
from onnxdiff.patching.port import Port, code_of, last_name, positional, with_keyword
from onnxdiff.patching.values import written

OPERATORS: Mapping[str, tuple[type[cst.BaseBinaryOp], type[cst.BaseAugOp]]] = {
    "add": (cst.Add, cst.AddAssign),
    "sub": (cst.Subtract, cst.SubtractAssign),
    "mul": (cst.Multiply, cst.MultiplyAssign),
    "div": (cst.Divide, cst.DivideAssign),
    "floordiv": (cst.FloorDivide, cst.FloorDivideAssign),
    "pow": (cst.Power, cst.PowerAssign),
    "matmul": (cst.MatrixMultiply, cst.MatrixMultiplyAssign),
}
Operation = cst.BinaryOperation | cst.AugAssign


class CallSite:
    """The nodes that may be one recorded call. A line can hold several of a kind, and no column was recorded."""

    def __init__(self, port: Port, place: Place) -> None:
        self.port, self.place = port, place
        self.stack = port.survey.built_at.get(place.module, ())
        self.bindings = Bindings(port, self.stack)

    def naming(self) -> Iterator[tuple[cst.Call, cst.BaseExpression]]:
        """The call that takes the arguments, and the name of its function or class. A layer's is where it is built."""
        own = [(self.place.file, self.place.line)]
        # A subclass's `super().__init__` comes before the line that names it.
        for file, line in [*self.stack[:2], *own] if is_layer(self.place.op) else own:
            for call in self.port.at(file, line, cst.Call):
                names = [x for x in self.bindings.expressions(call.func) if label(last_name(x)) == label(self.place.op)]
                names = [x for x in names if is_layer(last_name(x)) == is_layer(self.place.op)]
                yield from ((call, name) for name in names[:1])

    def running(self) -> list[cst.Call]:
        """The call that takes the tensors."""
        if not is_layer(self.place.op):
            return [call for call, _ in self.naming()]
        calls = self.port.at(self.place.file, self.place.line, cst.Call)
        return [call for call in calls if last_name(call.func) == self.place.module.rpartition(".")[2]]

    def containers(self) -> list[cst.Call]:
        """For a member of a `Sequential`, the call of that."""
        calls = self.port.at(self.place.file, self.place.line, cst.Call)
        named = [name for name in self.place.module.split(".") if not name.isdigit()]
        is_member = is_layer(self.place.op) and not self.running()
        return [call for call in calls if is_member and [last_name(call.func)] == named[-1:]]

    def expressions(self, *, before: bool = False) -> list[cst.BaseExpression]:
        """Those that give the call's result, or `before` its first operand."""
        calls = [*self.running(), *self.containers()]
        binary = [node for node in self.operators() if isinstance(node, cst.BinaryOperation)]
        if before:
            return [*filter(None, map(self.operand, calls)), *(node.left for node in binary)]
        return [*calls, *binary]

    def variables(self, node: cst.CSTNode, made_at: Place | None) -> list[cst.Name]:
        """Those that the node could read: the one assigned at `made_at`, or else unread ones, and then parameters."""
        port, function = self.port, self.port.around(node, cst.FunctionDef)
        if function is None:
            return []
        names = [x for x in port.nodes(port.file(node), cst.Name) if port.around(x, cst.FunctionDef) is function]
        stored = [
            x for x in names if port.around(x, cst.AssignTarget) and not isinstance(port.parent(x), cst.Attribute)
        ]
        earlier = [x for x in stored if port.lines(x)[0] < port.lines(node)[0]][::-1]
        if made := [x for x in earlier if made_at and made_at.line in port.lines(port.around(x, cst.Assign) or x)]:
            return made
        # A statement that only changes a tensor in place does not use it.
        read = {x.value for x in names if x not in stored and not port.around(x, cst.Expr)}
        parameters = [each.name for each in function.params.params if each.name.value != "self"]
        return [x for x in earlier if x.value not in read] + parameters

    def operators(self) -> list[Operation]:
        kinds = OPERATORS.get(label(self.place.op), ())
        nodes: list[Operation] = self.port.at(self.place.file, self.place.line, (cst.BinaryOperation, cst.AugAssign))
        return [x for x in nodes if isinstance(x.operator, kinds)]

    def is_method(self, call: cst.Call) -> bool:
        return ".Tensor." in self.place.op and isinstance(call.func, cst.Attribute)

    def operand(self, call: cst.Call) -> cst.BaseExpression | None:
        if self.is_method(call):
            return cst.ensure_type(call.func, cst.Attribute).value
        return next(iter(positional(call)), None)


def operands(node: Operation) -> tuple[cst.BaseExpression, cst.BaseExpression]:
    return (node.left, node.right) if isinstance(node, cst.BinaryOperation) else (node.target, node.value)


def counterpart(port: Port, op: str, *namespaces: str) -> str | None:
    """The dotted name of another framework's operation in the port's, from the first namespace that has it."""

    def is_alike(name: str) -> bool:
        same_rank = re.findall(r"\d", short_name(name)) == re.findall(r"\d", short_name(op))
        return same_rank and label(name) == label(op) and not name.endswith("_")

    for namespace in namespaces:
        owner = f"{port.survey.framework}.{namespace}".rstrip(".")
        names = [name for name in port.survey.names if name.rpartition(".")[0] == owner and is_alike(name)]
        names = [name for name in names if is_layer(name) == (namespace == "nn")]
        if names:
            return min(names, key=lambda name: short_name(name).lower() != short_name(op).lower())
    return None


def imported(port: Port, name: str | None, near: cst.CSTNode) -> cst.BaseExpression | None:
    """The shortest way to write a dotted name with what the file imports. None if there is no way."""
    known = {}
    statements: list[cst.Import | cst.ImportFrom] = [*port.nodes(port.file(near), cst.Import)]
    for statement in statements + port.nodes(port.file(near), cst.ImportFrom):
        if isinstance(statement.names, cst.ImportStar) or port.around(statement, cst.FunctionDef):
            continue
        for alias in statement.names:
            own = alias.evaluated_name
            if isinstance(statement, cst.ImportFrom):
                known[f"{code_of(statement.module or cst.Ellipsis())}.{own}"] = alias.evaluated_alias or own
            elif alias.evaluated_alias:
                known[own] = alias.evaluated_alias
            else:
                known[own.partition(".")[0]] = own.partition(".")[0]
    ways = [short + name[len(full) :] for full, short in known.items() if name and f"{name}.".startswith(f"{full}.")]
    return cst.parse_expression(min(ways, key=len)) if ways else None


def with_meanings(port: Port, call: cst.Call, name: str, stated: Mapping[str, Any]) -> cst.Call:
    """With keywords for those of the reference's arguments that are not the defaults of the function `name`."""
    parameters = port.survey.names.get(name)
    if parameters is None:
        parameters = {meaning: None for meaning, value in stated.items() if value}
    for parameter, default in parameters.items():
        spelling = spelling_of(name, parameter)
        if (value := stated.get(spelling.meaning)) is not None and not same_argument(spelling.write(value), default):
            call = with_keyword(call, parameter, written(spelling.write(value)))
    return call
