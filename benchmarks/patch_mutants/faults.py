"""Ordinary porting faults, as changes to any source text. They know nothing of the models, nor of `--patch`."""

import ast
import random
from collections.abc import Callable, Iterator

Change = tuple[ast.AST, str]
"""A node, and the text that takes its place."""
_ALIKE = [
    "relu gelu silu elu sigmoid tanh",
    "ReLU GELU LeakyReLU Tanh Sigmoid",
    "softmax log_softmax",
    "mean sum",
    "std var",
    "rsqrt sqrt",
    "MaxPool2D AvgPool2D",
    "MaxPool2d AvgPool2d",
]
_WORDS = {"bilinear": "bicubic", "reflect": "replicate", "tanh": "none"}
_OPERATORS = {ast.Add: "-", ast.Sub: "+", ast.Mult: "/", ast.Div: "*"}
text = ast.unparse


def _name(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ""


def _is(node: ast.AST, kind: type) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is kind


def other_float(node: ast.AST, draw: random.Random) -> Iterator[Change]:
    if _is(node, float):
        yield node, f"{node.value * draw.choice([0.1, 0.5, 2, 10]):.4g}"


def other_integer(node: ast.AST, draw: random.Random) -> Iterator[Change]:
    """An axis, a stride, a padding or a size."""
    if isinstance(node, ast.Call):
        for value in (*node.args, *(each.value for each in node.keywords)):
            if text(value).lstrip("-").isdigit():
                yield value, str(int(text(value)) + draw.choice([-1, 1]))


def other_flag(node: ast.AST, draw: random.Random) -> Iterator[Change]:
    if _is(node, bool):
        yield node, str(not node.value)
    if _is(node, str) and node.value in _WORDS:
        yield node, f'"{_WORDS[node.value]}"'


def forgotten_argument(node: ast.AST, draw: random.Random) -> Iterator[Change]:
    for left_out in node.keywords if isinstance(node, ast.Call) else ():
        yield node, text(ast.Call(node.func, node.args, [each for each in node.keywords if each is not left_out]))


def other_function(node: ast.AST, draw: random.Random) -> Iterator[Change]:
    for names in map(str.split, _ALIKE):
        if isinstance(node, ast.Attribute) and node.attr in names and text(node.value) != "self":
            yield node, f"{text(node.value)}.{draw.choice([name for name in names if name != node.attr])}"


def other_operator(node: ast.AST, draw: random.Random) -> Iterator[Change]:
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        yield node, f"(({text(node.left)}) {_OPERATORS[type(node.op)]} ({text(node.right)}))"


def forgotten_call(node: ast.AST, draw: random.Random) -> Iterator[Change]:
    if isinstance(node, ast.Call) and text(node.func).startswith("F."):
        yield node, f"({text(node.args[0])})"


def forgotten_term(node: ast.AST, draw: random.Random) -> Iterator[Change]:
    """A scale, a residual or a mask."""
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        yield node, f"({text(draw.choice([node.left, node.right]))})"


def extra_call(node: ast.AST, draw: random.Random) -> Iterator[Change]:
    if isinstance(node, ast.Call) and text(node.func).startswith("self."):
        yield node, f"F.relu({text(node)})"


def dropped_result(node: ast.AST, draw: random.Random) -> Iterator[Change]:
    if isinstance(node, ast.Call) and _name(node).endswith("_") and not _name(node).endswith("__"):
        yield node.func, text(node.func)[:-1]
    if isinstance(node, ast.Assign) and isinstance(call := node.value, ast.Call) and call.args:
        first = call.args[0] if text(call.func).startswith("F.") else getattr(call.func, "value", call.func)
        if text(first) == text(node.targets[0]):
            yield node, text(call)


def other_order(node: ast.AST, draw: random.Random) -> Iterator[Change]:
    if isinstance(node, ast.List) and len(node.elts) > 1:
        yield node, text(ast.List(node.elts[::-1]))


def other_variable(node: ast.AST, draw: random.Random) -> Iterator[Change]:
    if isinstance(node, ast.FunctionDef) and node.name == "forward":
        names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
        local = sorted({each.id for each in names if isinstance(each.ctx, ast.Store)} | {"x"})
        for each in names:
            if isinstance(each.ctx, ast.Load) and each.id in local:
                yield each, draw.choice(local)


FAULTS: list[Callable[[ast.AST, random.Random], Iterator[Change]]] = [
    other_float,
    other_integer,
    other_flag,
    forgotten_argument,
    other_function,
    other_operator,
    forgotten_call,
    forgotten_term,
    extra_call,
    dropped_result,
    other_order,
    other_variable,
]


def planted(sources: dict[str, str], fault: Callable, draw: random.Random) -> dict[str, str] | None:
    """The sources with one such fault, if they have a place for it."""
    nodes = [(file, node) for file, source in sources.items() for node in ast.walk(ast.parse(source))]
    if not (changes := [(file, *change) for file, node in nodes for change in fault(node, draw)]):
        return None
    file, node, new = draw.choice(changes)
    lines = sources[file].splitlines(keepends=True)
    start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
    end = sum(map(len, lines[: node.end_lineno - 1])) + node.end_col_offset
    return {**sources, file: sources[file][:start] + new + sources[file][end:]}
