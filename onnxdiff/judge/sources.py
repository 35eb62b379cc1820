"""The lines of the user's code that the page quotes for a call."""

import ast
import linecache
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from textwrap import dedent
from typing import TypeGuard

from onnxdiff.core.encoding import source_key
from onnxdiff.core.place import Place
from onnxdiff.core.report import SideName
from onnxdiff.core.text import cut

_CONTEXT = 2
_LONGEST_CONSTRUCTOR, _MOST_CONSTRUCTORS = 12, 3
_LONGEST_LINE = 240


def quoted_sources(places: Iterable[tuple[SideName, Place]]) -> dict[str, list[tuple[int, str]]]:
    """Numbered lines by `source_key`. A place whose file is not at hand has none."""
    return {source_key(side, place): lines for side, place in places if (lines := _quote(place))}


def written_keywords(place: Place) -> set[str]:
    """The keywords on the call's line, and on those that build its layer."""
    lines = linecache.getlines(place.file or "")
    if not place.line or place.line > len(lines):
        return set()
    text = "".join(lines[number - 1] for number in (*_constructor(place, lines), place.line))
    return set(re.findall(r"[(,]\s*(\w+)\s*=(?!=)", text))


def is_condition(place: Place) -> bool:
    line = linecache.getline(place.file or "", place.line or 0)
    return re.search(r"\b(if|elif|while)\b", line.partition("#")[0]) is not None


def _quote(place: Place) -> list[tuple[int, str]]:
    if not place.file or not place.line:
        return []
    linecache.checkcache(place.file)
    lines = linecache.getlines(place.file)
    if not 0 < place.line <= len(lines):
        return []
    around = range(max(place.line - _CONTEXT, 1), min(place.line + _CONTEXT, len(lines)) + 1)
    written = [number for number in around if number == place.line or lines[number - 1].strip()]
    numbers = sorted({*_constructor(place, lines), *range(written[0], written[-1] + 1)})
    texts = dedent("\n".join(lines[number - 1].rstrip() for number in numbers)).split("\n")
    return [(number, cut(text, _LONGEST_LINE)) for number, text in zip(numbers, texts, strict=True)]


def _constructor(place: Place, lines: Sequence[str]) -> list[int]:
    """A layer's arguments stand where its class builds it or its container, which is where a fix goes.

    The source does not say which branch of a constructor ran, so each is quoted.
    """
    line, classes = place.line or 0, _classes("".join(lines))
    owners = [owner for owner in classes if line in _span(owner)][-1:]
    for owner in owners:  # the list grows by the base classes that this file defines
        owners += [x for x in classes if x.name in map(ast.unparse, owner.bases) and x not in owners]
    *outer, last = place.module.split(".")
    # A member of a container is often called in a loop, where the line does not name it.
    names = [name for name in (last, *reversed(outer)) if re.search(rf"self\.{re.escape(name)}\b", lines[line - 1])]
    for name in names or (outer[-1:] if last.isdigit() and place.op.rpartition(".")[2][:1].isupper() else []):
        for owner in owners:
            if found := [_span(node) for node in ast.walk(owner) if _builds(node, f"self.{name}")]:
                return [number for span in found[:_MOST_CONSTRUCTORS] for number in span[:_LONGEST_CONSTRUCTOR]]
    return []


def _builds(node: ast.AST, target: str) -> TypeGuard[ast.stmt]:
    """`self.conv = None` in the other branch builds nothing."""
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return False
    stored = (ast.unparse(x) for x in ast.walk(node) if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store))
    return target in stored and any(isinstance(x, ast.Call) for x in ast.walk(node))


@lru_cache(maxsize=8)
def _classes(source: str) -> list[ast.ClassDef]:
    """An inner class follows its outer one."""
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)]
    except (SyntaxError, ValueError):  # a notebook's cell, or a file that was edited since it ran
        return []


def _span(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
