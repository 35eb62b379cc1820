"""The port's source files as syntax trees that keep every byte, and changes to them."""

import ast
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import libcst as cst
from libcst.metadata import CodeRange, MetadataWrapper, ParentNodeProvider, PositionProvider

from onnxdiff.core.survey import Survey

N = TypeVar("N", bound=cst.CSTNode)
Rewrite = Sequence[tuple[cst.CSTNode, Callable[[Any], Any]]]
"""Nodes, each with what to make of it. A function gets its node with the changes inside that already made."""


class Port:
    """A file is parsed when it is first needed. Files that may not be edited are not seen at all."""

    def __init__(self, survey: Survey, texts: Mapping[str, bytes]) -> None:
        self.survey = survey
        self._texts = dict(sorted(texts.items()))
        self._modules: dict[str, cst.Module | None] = {}
        self._nodes: dict[str, list[cst.CSTNode]] = defaultdict(list)
        self._places: dict[cst.CSTNode, tuple[str, CodeRange]] = {}
        self._parents: dict[cst.CSTNode, cst.CSTNode] = {}

    def nodes(self, file: str | None, kind: type[N] | tuple[type[N], ...]) -> list[N]:
        """An inner node comes before its outer one."""
        if file is None or (file := os.path.realpath(file)) not in self._texts:
            return []
        if file not in self._modules:
            self._parse(file)
        return [node for node in self._nodes[file] if isinstance(node, kind)]

    def at(self, file: str | None, line: int | None, kind: type[N] | tuple[type[N], ...]) -> list[N]:
        return [node for node in self.nodes(file, kind) if line in self.lines(node)]

    def mentioning(self, name: str, kind: type[N] | tuple[type[N], ...], near: cst.CSTNode) -> Iterator[N]:
        """The nodes of all files that hold this name, beginning with the file of `near`."""
        for file in sorted(self._texts, key=lambda each: each != self.file(near)):
            if not name.isascii() or name.encode() in self._texts[file]:
                yield from self.nodes(file, kind)

    def file(self, node: cst.CSTNode) -> str:
        return self._places[node][0]

    def lines(self, node: cst.CSTNode) -> range:
        span = self._places[node][1]
        return range(span.start.line, span.end.line + 1)

    def parent(self, node: cst.CSTNode) -> cst.CSTNode | None:
        return self._parents.get(node)

    def around(self, node: cst.CSTNode, kind: type[N] | tuple[type[N], ...]) -> N | None:
        outer = self.parent(node)
        while outer is not None and not isinstance(outer, kind):
            outer = self.parent(outer)
        return outer

    def rewritten(self, rewrite: Rewrite) -> dict[str, bytes]:
        """The new text of each file that changes. There is none if one would not be Python any more."""
        texts = {}
        for file in {self.file(node) for node, _ in rewrite}:
            module = self._modules[file]
            assert module is not None
            try:
                texts[file] = module.visit(_Rewriter(rewrite)).bytes
                ast.parse(texts[file])
            except (cst.CSTValidationError, SyntaxError, RecursionError):
                return {}
        return {file: text for file, text in texts.items() if text != self._texts[file]}

    def _parse(self, file: str) -> None:
        self._modules[file] = None
        # A sum of some hundred terms is too deep a tree for libcst.
        with suppress(cst.ParserSyntaxError, SyntaxError, UnicodeError, RecursionError):
            module = cst.parse_module(self._texts[file])
            if module.bytes != self._texts[file]:  # An edit would change more than it means to.
                return
            wrapper = MetadataWrapper(module, unsafe_skip_copy=True)
            positions, parents = wrapper.resolve(PositionProvider), wrapper.resolve(ParentNodeProvider)
            self._modules[file], self._nodes[file] = module, list(positions)
            self._places |= {node: (file, span) for node, span in positions.items()}
            self._parents |= parents


class _Rewriter(cst.CSTTransformer):
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        for node, change in self._rewrite:
            if node is original_node:
                updated_node = change(updated_node)
        return updated_node


def replacing(node: cst.CSTNode, new: cst.CSTNode) -> Rewrite:
    return [(node, lambda _: new)]


def code_of(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def last_name(node: cst.CSTNode) -> str:
    """`eps` for `eps`, `self.eps` and `config["eps"]`. Empty for other expressions."""
    match node:
        case cst.Name(value=name) | cst.Attribute(attr=cst.Name(value=name)):
            return name
        case cst.Subscript(slice=[cst.SubscriptElement(slice=cst.Index(value=cst.SimpleString() as key))]):
            return str(key.evaluated_value)
    return ""


def positional(call: cst.Call) -> list[cst.BaseExpression]:
    """Those arguments whose position is known."""
    found = []
    for argument in call.args:
        if argument.keyword or argument.star:
            break
        found.append(argument.value)
    return found


def keywords(call: cst.Call) -> dict[str, cst.BaseExpression]:
    return {argument.keyword.value: argument.value for argument in call.args if argument.keyword}


def with_keyword(call: cst.Call, name: str, value: cst.BaseExpression) -> cst.Call:
    tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    return with_argument(call, len(call.args), cst.Arg(value, cst.Name(name), tight))


def with_argument(call: cst.Call, position: int, new: cst.Arg) -> cst.Call:
    arguments = list(call.args)
    if arguments and position == len(arguments):
        # What follows the last argument stays last, and the new one goes on its line.
        last = arguments[-1]
        new = new.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
        arguments[-1] = last.with_changes(
            comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=cst.SimpleWhitespace("")
        )
    return call.with_changes(args=[*arguments[:position], new, *arguments[position:]])
