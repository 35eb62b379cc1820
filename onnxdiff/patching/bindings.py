"""Follow a name back to the expressions that it may stand for: through assignments, parameters and attributes.

This reads names and runs nothing, so it finds too much. Each find is only a candidate for a comparison.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import libcst as cst
from libcst import matchers

from onnxdiff.core.survey import Line
from onnxdiff.patching.port import Port, keywords, last_name, positional

_DEEPEST = 8
_SIZES = frozenset({"shape", "size", "len", "numel", "ndim", "item"})


@dataclass(frozen=True)
class Omitted:
    """A call that leaves a parameter at its default."""

    call: cst.Call
    name: str
    default: cst.BaseExpression


@dataclass(frozen=True)
class Bindings:
    port: Port
    stack: Sequence[Line]
    """The lines that built the layer in question. Of several callers, one that is among them is the right one."""

    def origins(
        self, node: cst.BaseExpression, seen: tuple[object, ...] = ()
    ) -> Iterator[cst.BaseExpression | Omitted]:
        """All that lies behind the expression, and then the expression itself."""
        for bound in self._bound_to(node) if len(seen) < _DEEPEST else ():
            if isinstance(bound, Omitted):
                yield bound
            elif bound not in seen:
                yield from self.origins(bound, (*seen, node))
        yield node

    def expressions(self, node: cst.BaseExpression) -> list[cst.BaseExpression]:
        return [each for each in dict.fromkeys(self.origins(node)) if not isinstance(each, Omitted)]

    def behind(self, node: cst.CSTNode) -> list[cst.BaseExpression]:
        """Every expression inside the node, and inside all that its names stand for."""
        found = dict.fromkeys(_inside(node))
        for _ in range(_DEEPEST):
            bound = [x for each in found for x in self._bound_to(each) if not isinstance(x, Omitted)]
            found |= dict.fromkeys(inner for each in bound if each not in found for inner in _inside(each))
        return list(found)

    def follows_the_input(self, node: cst.BaseExpression) -> bool:
        """Whether a tensor's size or value may go into it. No fixed number can stand for such an expression."""
        function = self.port.around(node, cst.FunctionDef)
        if function and function.name.value == "__init__":
            return False
        return any(last_name(each) in _SIZES for each in self.behind(node))

    def _bound_to(self, node: cst.BaseExpression) -> Iterator[cst.BaseExpression | Omitted]:
        match node:
            case cst.Name():
                yield from self._of_variable(node)
            case cst.IfExp() | cst.BooleanOperation():
                yield from (node.body, node.orelse) if isinstance(node, cst.IfExp) else (node.left, node.right)
            case cst.Call(
                func=cst.Attribute(attr=cst.Name(value="get")), args=[cst.Arg(cst.SimpleString() as key), *more]
            ):
                yield from self._of_member(str(key.evaluated_value), node)
                yield from (each.value for each in more)
            case cst.Attribute(value=cst.Name(value="self")) if own := self._of_own_attribute(node):
                yield from own
            case cst.Attribute() | cst.Subscript() if last_name(node):
                yield from self._of_member(last_name(node), node)

    def _of_variable(self, node: cst.Name) -> Iterator[cst.BaseExpression | Omitted]:
        port, name = self.port, node.value
        assigned = [x for x in self._assignments(name, node) if isinstance(x[0], cst.Name)]
        scope = port.around(node, cst.FunctionDef)
        while scope:
            local = [value for target, value in assigned if port.around(target, cst.FunctionDef) is scope]
            yield from local
            parameters = (*scope.params.posonly_params, *scope.params.params, *scope.params.kwonly_params)
            if parameter := next((each for each in parameters if each.name.value == name), None):
                yield from self._passed(scope, parameter)
            if local or parameter:
                return
            scope = port.around(scope, cst.FunctionDef)
        outermost = [value for target, value in assigned if not port.around(target, (cst.FunctionDef, cst.ClassDef))]
        yield from [value for value in outermost if port.file(value) == port.file(node)] or outermost

    def _passed(self, function: cst.FunctionDef, parameter: cst.Param) -> Iterator[cst.BaseExpression | Omitted]:
        port, name = self.port, parameter.name.value
        order = [*function.params.posonly_params, *function.params.params]
        order = order[1:] if order and order[0].name.value in ("self", "cls") else order
        calls = self._callers(function)
        running = [x for x in calls if any(file == port.file(x) and line in port.lines(x) for file, line in self.stack)]
        for call in running or calls:
            given = dict(zip((each.name.value for each in order), positional(call), strict=False)) | keywords(call)
            if name in given:
                yield given[name]
                continue
            if any(argument.star for argument in call.args):
                yield from self._of_member(name, call)
            if parameter.default:
                yield from (parameter.default, Omitted(call, name, parameter.default))
        if parameter.default and not running:
            yield parameter.default

    def _callers(self, function: cst.FunctionDef) -> list[cst.Call]:
        port, name = self.port, function.name.value
        if name != "__init__" or not (owner := port.around(function, cst.ClassDef)):
            return [call for call in port.mentioning(name, cst.Call, function) if last_name(call.func) == name]

        def builds(call: cst.Call) -> bool:
            if last_name(call.func) == "__init__" and (child := port.around(call, cst.ClassDef)):
                return any(last_name(base.value) == owner.name.value for base in child.bases)
            return last_name(call.func) == owner.name.value

        return [*filter(builds, port.mentioning(owner.name.value, cst.Call, function))]

    def _of_own_attribute(self, node: cst.Attribute) -> list[cst.BaseExpression]:
        owner, assigned = self.port.around(node, cst.ClassDef), self._assignments(node.attr.value, node)
        return [
            value
            for target, value in assigned
            if self.port.around(target, cst.ClassDef) is owner and not self._is_local(target)
        ]

    def _of_member(self, name: str, near: cst.CSTNode) -> Iterator[cst.BaseExpression]:
        """A field of a configuration, however that is made: by keyword, as a dict, or by assignment."""
        for argument in self.port.mentioning(name, cst.Arg, near):
            if argument.keyword and argument.keyword.value == name:
                yield argument.value
        for entry in self.port.mentioning(name, cst.DictElement, near):
            if isinstance(entry.key, cst.SimpleString) and entry.key.evaluated_value == name:
                yield entry.value
        yield from (value for target, value in self._assignments(name, near) if not self._is_local(target))

    def _is_local(self, target: cst.CSTNode) -> bool:
        return isinstance(target, cst.Name) and self.port.around(target, cst.FunctionDef) is not None

    def _assignments(self, name: str, near: cst.CSTNode) -> list[tuple[cst.CSTNode, cst.BaseExpression]]:
        found = []
        for each in self.port.mentioning(name, cst.Assign, near):
            found += [pair for target in each.targets for pair in _unpacked(target.target, each.value)]
        found += [(x.target, x.value) for x in self.port.mentioning(name, cst.AnnAssign, near) if x.value]
        return [(target, value) for target, value in found if last_name(target) == name]


def _unpacked(target: cst.CSTNode, value: cst.BaseExpression) -> Iterator[tuple[cst.CSTNode, cst.BaseExpression]]:
    """In `n, c = x.shape`, each name gets the whole value."""
    if not isinstance(target, cst.Tuple | cst.List):
        yield target, value
        return
    parts = [each.value for each in value.elements] if isinstance(value, cst.Tuple | cst.List) else []
    for index, element in enumerate(target.elements):
        yield from _unpacked(element.value, parts[index] if len(parts) == len(target.elements) else value)


def _inside(node: cst.CSTNode) -> list[cst.BaseExpression]:
    found = matchers.findall(node, matchers.MatchIfTrue(lambda each: isinstance(each, cst.BaseExpression)))
    return [each for each in found if isinstance(each, cst.BaseExpression)]
