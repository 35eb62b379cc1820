"""The ways to make an expression give another value. The one nearest to where the value comes from is first."""

import ast
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import libcst as cst
import numpy as np

from onnxdiff.core.arguments import same_argument
from onnxdiff.patching.bindings import Bindings, Omitted
from onnxdiff.patching.port import Rewrite, code_of, last_name, replacing, with_keyword

NO_LITERAL = object()
_WRITTEN_DIGITS = 4


def settings(bindings: Bindings, node: cst.BaseExpression, old: Any, new: Any) -> Iterator[Rewrite]:
    """For an expression that is known to give `old`."""
    origins = bindings.expressions(node)
    computed = [each for each in origins if isinstance(each, cst.BinaryOperation | cst.Call)]
    if _is_number(old) and _is_number(new):
        yield from (rewrite for each in computed for rewrite in _solved(each, old, new))
        if old > 1 and math.isclose(new * new, old, rel_tol=1e-6) and literal(node) is NO_LITERAL:
            yield replacing(node, cst.parse_expression(f"({code_of(atom(node))} ** 0.5)"))
    yield from of_literals(bindings, node, old, new)
    # The last resort is a literal in place of a name or a formula.
    if literal(node) is NO_LITERAL and not bindings.follows_the_input(node):
        yield from (replacing(each, written(new, old)) for each in dict.fromkeys([*computed, node]))


def of_literals(bindings: Bindings, node: cst.BaseExpression, old: Any, new: Any) -> Iterator[Rewrite]:
    """Only by changing literals that are seen to hold `old`, so for any expression."""
    for each in dict.fromkeys(bindings.origins(node)):
        if isinstance(each, Omitted):
            if _holds(each.default, old):
                yield adding(each.call, each.name, written(new, literal(each.default)))
        elif isinstance(each, cst.List | cst.Tuple) and _has_length(len(each.elements), old, new):
            yield from of_elements(bindings, [element.value for element in each.elements], old, new)
        elif _holds(each, old):
            yield replacing(each, written(new, literal(each), like=each))
        elif isinstance(each, cst.UnaryOperation) and isinstance(each.operator, cst.Minus) and _is_number(old):
            yield from of_literals(bindings, each.expression, -old, -new) if _is_number(new) else ()


def of_elements(
    bindings: Bindings, nodes: Sequence[cst.BaseExpression], old: Sequence[Any], new: Sequence[Any]
) -> Iterator[Rewrite]:
    """Only the elements that differ change, so that a size which is read from a tensor stays as it is."""
    if not _has_length(len(nodes), old, new):
        return
    if any(literal(node) is not NO_LITERAL and not _holds(node, x) for node, x in zip(nodes, old, strict=True)):
        return
    differing = [index for index in range(len(nodes)) if not same_argument(old[index], new[index])]
    sources = {i: next((j for j in differing if same_argument(old[j], new[i])), None) for i in differing}
    if None not in sources.values() and len(set(sources.values())) == len(differing):
        yield [pair for i, j in sources.items() if j is not None for pair in replacing(nodes[i], nodes[j])]
        return
    each = [next(of_literals(bindings, nodes[i], old[i], new[i]), None) for i in differing]
    if all(each):
        yield [pair for rewrite in each for pair in rewrite or ()]


def adding(call: cst.Call, name: str, value: cst.BaseExpression) -> Rewrite:
    return [(call, lambda updated: with_keyword(updated, name, value))]


def literal(node: cst.CSTNode) -> Any:
    """Its value, with lists for tuples as in a recorded call."""
    try:
        value = ast.literal_eval(f"({code_of(node)})")
    except (ValueError, TypeError, SyntaxError):
        return NO_LITERAL
    return list(value) if isinstance(value, tuple) else value


def written(value: Any, instead_of: Any = None, like: cst.CSTNode | None = None) -> cst.BaseExpression:
    """A literal in the manner of the one that it replaces."""
    if isinstance(value, list) and value and not isinstance(instead_of, list) and value == value[:1] * len(value):
        value = value[0]
    if isinstance(value, float) and value.is_integer() and type(instead_of) is int:
        value = int(value)
    text = _text(tuple(value) if isinstance(value, list) and isinstance(like, cst.Tuple) else value)
    if isinstance(value, str) and value.isidentifier() and not (like and code_of(like).startswith("'")):
        text = f'"{value}"'
    return cst.parse_expression(text)


def atom(node: cst.BaseExpression) -> cst.BaseExpression:
    """In parentheses, unless it needs none beside any operator."""
    if node.lpar or last_name(node) or isinstance(node, cst.Call | cst.Subscript | cst.Integer | cst.Float):
        return node
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        items = ", ".join(map(_text, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' if len(value) == 1 else ''})"
    if not isinstance(value, float):
        return repr(value)
    if not math.isfinite(value):
        return f'float("{value}")'
    with np.errstate(over="ignore"):
        narrow = np.float32(value)
    # A number that has been through float32 is written as it was before.
    shortest = float(str(narrow)) if float(narrow) == value else value
    return re.sub(r"e([-+])0", r"e\1", repr(shortest))


def _solved(node: cst.BaseExpression, old: float, new: float) -> Iterator[Rewrite]:
    """In `width ** -1` or `2 * width`, another short literal may give the new value, for every width."""
    if not isinstance(node, cst.BinaryOperation) or not (old and new) or literal(node.left) == literal(node.right):
        return
    for operand in (node.left, node.right):
        if not _is_number(number := literal(operand)):
            continue
        match node.operator, operand is node.right:
            case cst.Power(), True if old > 0 and new > 0 and old != 1:
                solved = number * math.log(new) / math.log(old)
            case (cst.Multiply(), _) | (cst.Divide(), False):
                solved = number * new / old
            case cst.Divide(), True:
                solved = number * old / new
            case _:
                continue
        if math.isclose(short := float(f"{solved:.{_WRITTEN_DIGITS}g}"), solved, rel_tol=1e-6):
            yield replacing(operand, written(short, number))


def _holds(node: cst.CSTNode, value: Any) -> bool:
    return (own := literal(node)) is not NO_LITERAL and same_argument(own, value)


def _has_length(length: int, *values: Any) -> bool:
    return all(isinstance(value, list | tuple) and len(value) == length for value in values)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
