"""The lines of the user's code that the page quotes for a call."""

import ast
import linecache
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from textwrap import dedent

from onnxdiff.core.encoding import source_key
from onnxdiff.core.place import Place
from onnxdiff.core.report import SideName
from onnxdiff.core.text import cut

_CONTEXT = 2
_LONGEST_CONSTRUCTOR = 6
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


def _constructor(place: Place, lines: Sequence[str]) -> Sequence[int]:
    """A layer's arguments stand where its class assigns it, which is where a fix goes."""
    line, target = place.line or 0, f"self.{place.module.rpartition('.')[2]}"
    if f"{target}(" not in lines[line - 1]:
        return []
    owners = [assignments for span, assignments in _classes("".join(lines)) if line in span]
    found = [span for name, span in owners[-1] if name == target] if owners else []
    return found[0][:_LONGEST_CONSTRUCTOR] if len(found) == 1 else []


@lru_cache(maxsize=8)
def _classes(source: str) -> list[tuple[range, list[tuple[str, range]]]]:
    """Each class's lines, with the targets and lines of its assignments. An inner class follows its outer one."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a notebook's cell, or a file that was edited since it ran
        return []
    return [
        (_span(owner), [(ast.unparse(x.targets[0]), _span(x)) for x in ast.walk(owner) if isinstance(x, ast.Assign)])
        for owner in ast.walk(tree)
        if isinstance(owner, ast.ClassDef)
    ]


def _span(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
