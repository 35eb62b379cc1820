"""One recorded call as a Python expression."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from onnxdiff.core.capture import Arguments, Call, Capture
from onnxdiff.core.framework import Framework, Syntax
from onnxdiff.reproducers import custom, names
from onnxdiff.reproducers.literals import Code, identifier, index, invocation, literal
from onnxdiff.reproducers.scene import syntax_of


def is_hidden(call: Call) -> bool:
    """Whether it stands for code that the recorder could not see."""
    return (call.opaque_reason or "").startswith("code outside")


def obstacle(framework: Framework, call: Call) -> str | None:
    """Why no script can make this call."""
    op = call.place.op
    if is_hidden(call):
        return "NumPy or other code outside the framework computes it"
    if custom.is_custom(call):
        return (
            None
            if custom.definition(framework.name, call)
            else f"the source of {op} was not found, or needs more of the model's code"
        )
    if (foreign := syntax_of(framework).foreign_operators) and re.match(foreign, op):
        return f"{op} is an operator of another library"
    if not re.fullmatch(rf"{framework.name}(\.[A-Za-z_]\w*)+", op, re.ASCII) or len(call.roles) != len(call.inputs):
        return f"'{op}' is no plain call of {framework.title}"
    return None


def bound(arguments: Arguments, roles: Sequence[str], operands: Sequence[str]) -> dict[str, Any]:
    """All arguments by name, with the tensors in their places and first."""
    named: dict[str, Any] = dict.fromkeys(role.partition(".")[0] for role in roles)
    named |= copy.deepcopy(dict(arguments))
    for role, operand in zip(roles, operands, strict=True):
        name, *path = role.split(".")
        named[name] = _placed(named[name], path, Code(operand))
    return named


def keywords(named: Arguments) -> list[str]:
    """Tensors first, and what is None last."""
    order = sorted(
        named, key=lambda k: (named[k] is None, not isinstance(named[k], Code), k not in names.LEADING_ARGUMENTS)
    )
    return [f"{identifier(name)}={literal(named[name])}" for name in order]


def expression(syntax: Syntax, capture: Capture, call: Call, overrides: Arguments, operands: Sequence[str]) -> str:
    """For any call but that of a layer that must be built. An assignment to a subscript gives a statement."""
    op, roles = syntax.as_written(call.place.op, list(call.roles))
    named = bound({**call.arguments, **overrides}, roles, operands)
    if isinstance(dtype := named.get("dtype"), str) and dtype.isidentifier():
        named["dtype"] = Code(syntax.dtype.format(identifier(dtype)))
    owner, _, name = op.rpartition(".")
    if custom.is_custom(call):
        return invocation(f"{identifier(owner)}.apply", [literal(value) for value in _in_custom_order(call, named)])
    if not owner.endswith(".Tensor"):
        return invocation(op, _argument_list(name, named))
    receiver = named.pop(next(iter(named)))
    if name in syntax.properties and not named:
        return f"{receiver}.{name}"
    if name in ("__getitem__", "__setitem__"):
        subscript = f"{receiver}[{_subscript(capture, call, named['index'])}]"
        return f"{subscript} = {literal(named['value'])}" if "value" in named else subscript
    plain = syntax.operator_methods.get(name)
    if (
        plain is not None
        and "other" in named
        and all(k == "other" or (k, v) in plain.items() for k, v in named.items())
    ):
        return _operator(name, receiver, [literal(named["other"])])
    if name.startswith("__"):
        return _operator(name, receiver, [literal(value) for value in named.values()])
    return invocation(f"{receiver}.{name}", _argument_list(name, named))


def _placed(tree: Any, path: Sequence[str], operand: Code) -> Any:
    if not path:
        return operand
    if not path[0].isdecimal():
        return {**(tree if isinstance(tree, dict) else {}), path[0]: operand}
    position, items = int(path[0]), tree if isinstance(tree, list) else []
    items = [*items, *[None] * (position + 1 - len(items))]
    items[position] = _placed(items[position], path[1:], operand)
    return items


def _argument_list(function: str, named: dict[str, Any]) -> list[str]:
    """Keywords wherever they are allowed, since a fix names its argument."""
    numbered = sorted((name for name in named if re.fullmatch(r"arg\d+", name)), key=lambda name: int(name[3:]))
    leading: list[str] = [name for name in ("input", "x") if name in named and name == next(iter(named))]
    leading += [name for name in ("other", "y") if leading and [name] == list(named)[1:2]]
    order = names.BY_POSITION.get(function, (*leading, *numbered))
    given = [name for name in order if name.lstrip("*") in named]
    positional = ["*" * name.startswith("*") + literal(named[name.lstrip("*")]) for name in given]
    return positional + keywords({k: v for k, v in named.items() if k not in given and f"*{k}" not in given})


def _in_custom_order(call: Call, named: dict[str, Any]) -> list[Any]:
    order = custom.parameters(call)
    return [named[name] for name in sorted(named, key=lambda name: [*order, name].index(name))]


def _subscript(capture: Capture, call: Call, entries: Any) -> str:
    if not isinstance(entries, list):
        return index(entries)
    before, after = (len(capture.values[name].shape) for name in (call.inputs[0], (*call.outputs, *call.inputs)[0]))
    # The record does not tell x[0, 2] from x[[0, 2]], but the result's axes do.
    picks = all(isinstance(entry, int) for entry in entries) and before == after and "get" in call.place.op
    return literal(entries) if picks else ", ".join(map(index, entries)) or "()"


def _operator(method: str, receiver: str, others: list[str]) -> str:
    name = method.strip("_")
    if name in names.UNARY_OPERATORS and not others:
        return names.UNARY_OPERATORS[name].format(receiver)
    if len(others) == 1:
        other = f"({others[0]})" if others[0].startswith("-") else others[0]
        if name in names.BINARY_OPERATORS:
            return f"{receiver} {names.BINARY_OPERATORS[name]} {other}"
        if name.startswith("r") and name[1:] in names.BINARY_OPERATORS:
            return f"{other} {names.BINARY_OPERATORS[name[1:]]} {receiver}"
    return invocation(f"{receiver}.{method}", others)
