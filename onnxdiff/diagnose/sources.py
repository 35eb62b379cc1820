"""The user's code that a report quotes for a call: its own statement, and those that build its layer.

Reports get attached to bug reports, so nothing around those statements is quoted.
"""

import ast
import linecache
import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from textwrap import dedent
from typing import TypeGuard

from onnxdiff.core.encoding import source_key
from onnxdiff.core.place import Place
from onnxdiff.core.report import SideName
from onnxdiff.core.text import cut

_LONGEST_STATEMENT, _MOST_CONSTRUCTORS = 12, 3
_LONGEST_LINE = 240
_MOST_FOLLOWED = 12
# A statement that builds a layer may also download it.
_CREDENTIAL = re.compile(r"""((?:token|secret|password|_key)\s*=\s*)(["']).*?\2""", re.IGNORECASE)


def quoted_sources(places: Iterable[tuple[SideName, Place]]) -> dict[str, list[tuple[int, str]]]:
    """Numbered lines by `source_key`. A place whose file is not at hand has none."""
    return {source_key(side, place): lines for side, place in places if (lines := _quote(place))}


def written_keywords(place: Place) -> set[str]:
    """The keywords on the call's line, and on those that build its layer."""
    lines = linecache.getlines(place.file or "")
    if not place.line or place.line > len(lines):
        return set()
    numbers = [number for statement in _constructors(place, lines) for number in _span(statement)]
    text = "".join(lines[number - 1] for number in (*numbers, place.line))
    return set(re.findall(r"[(,]\s*(\w+)\s*=(?!=)", text))


def written_numbers(place: Place) -> set[float]:
    """The literals of the call's statement. Of an `if` or a loop, those on this line."""
    statements = _statements("".join(linecache.getlines(place.file or "")))
    spanning = [node for node in statements if place.line in _span(node)][-1:]
    constants = [x for node in spanning for x in ast.walk(node) if isinstance(x, ast.Constant)]
    if spanning and hasattr(spanning[0], "body"):
        constants = [x for x in constants if x.lineno == place.line]
    return {x.value for x in constants if isinstance(x.value, int | float)}


def is_condition(place: Place) -> bool:
    line = linecache.getline(place.file or "", place.line or 0)
    return re.search(r"\b(if|elif|while)\b", line.partition("#")[0]) is not None


def is_in_loop(place: Place) -> bool:
    statements = _statements("".join(linecache.getlines(place.file or "")))
    spanning = [node for node in statements if place.line in _span(node)]
    listing = bool(spanning) and any(isinstance(node, ast.comprehension) for node in ast.walk(spanning[-1]))
    return listing or any(isinstance(node, ast.For | ast.While) for node in spanning)


def line_that_made(
    place: Place, attribute: str | None, numbers: Sequence[float], *, makes: bool
) -> tuple[str, int] | None:
    """The name and the line of the assignment behind a constant that the call at this place reads, or `makes`.

    Names are followed back from its statement, and one that spells out one of the `numbers` is the answer. Failing
    that, it is the only assignment to the `attribute`, or to what the call is given.
    """
    statements = _statements("".join(linecache.getlines(place.file or "")))
    around = [node for node in statements if place.line in _span(node)]
    if not around:
        return None

    def assignments(name: str, reader: ast.stmt) -> list[ast.stmt]:
        """An attribute is set anywhere in its class, and a variable earlier in its function, or else in the file."""
        scopes = [x for x in statements if isinstance(x, ast.ClassDef | ast.FunctionDef) and reader.lineno in _span(x)]
        found = [node for node in statements if name in _assigned(node) and node is not reader]
        if name.startswith("self."):
            return [x for x in found if scopes and x.lineno in _span(scopes[0])] or found
        local = [x for x in found if scopes and scopes[-1].lineno < x.lineno < reader.lineno]
        return local[-1:] or [x for x in found if not x.col_offset][-1:]

    def behind(reader: ast.stmt, part: ast.AST) -> list[ast.stmt]:
        names = dict.fromkeys(ast.unparse(x) for x in ast.walk(part) if isinstance(x, ast.Name | ast.Attribute))
        return [node for name in names for node in assignments(name, reader)]

    own, operation = around[-1], place.op.rpartition(".")[2]
    calls = [x for x in ast.walk(own) if isinstance(x, ast.Call) and ast.unparse(x.func).endswith(f".{operation}")]
    if attribute:
        direct = assignments(f"self.{attribute}", own)
    elif makes and len(calls) == 1:
        direct = behind(own, calls[0])
        if any(_spells(calls[0], number) for number in numbers):
            direct = [own] if _assigned(own) else []
    else:  # The line's variables hold its data, which must not be followed.
        direct = [node for node in behind(own, own) if not node.col_offset or _assigned(node)[0].startswith("self.")]
    reached = list(direct)
    for node in reached:  # The list grows by what each statement reads.
        if any(_spells(node, number) for number in numbers):
            return _assigned(node)[0].removeprefix("self."), node.lineno
        if len(reached) < _MOST_FOLLOWED:
            reached += [each for each in behind(node, node) if each not in reached]
    return (_assigned(direct[0])[0].removeprefix("self."), direct[0].lineno) if len(direct) == 1 else None


def _assigned(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        stored = (x for x in ast.walk(node) if isinstance(x, ast.Name | ast.Attribute) and isinstance(x.ctx, ast.Store))
        return [*map(ast.unparse, stored)]
    buffer = isinstance(node, ast.Expr) and re.match(r"self\.register_buffer\((?:name=)?'(\w+)'", ast.unparse(node))
    return [f"self.{buffer[1]}"] if buffer else []


def _spells(node: ast.AST, number: float) -> bool:
    """Whether the number stands in the code, other than as an index."""
    indices = {id(x) for each in ast.walk(node) if isinstance(each, ast.Subscript) for x in ast.walk(each.slice)}
    literals = (x.value for x in ast.walk(node) if isinstance(x, ast.Constant) and id(x) not in indices)
    return any(isinstance(x, int | float) and math.isclose(x, abs(number), rel_tol=1e-6) for x in literals)


def _quote(place: Place) -> list[tuple[int, str]]:
    if not place.file or not place.line:
        return []
    linecache.checkcache(place.file)
    lines = linecache.getlines(place.file)
    if not 0 < place.line <= len(lines):
        return []
    quoted = _call_statement(place.line, lines)
    for statement in _constructors(place, lines):
        quoted |= _text_of(statement, lines, _span(statement)[:_LONGEST_STATEMENT])
    numbers = sorted(quoted)
    code = dedent("\n".join(quoted[number] for number in numbers))
    texts = _CREDENTIAL.sub(r"\1\2...\2", code).split("\n")
    return [(number, cut(text, _LONGEST_LINE)) for number, text in zip(numbers, texts, strict=True)]


def _call_statement(line: int, lines: Sequence[str]) -> dict[int, str]:
    """Of an `if` or a loop, and in a file that does not parse, only this line."""
    statements = [node for node in _statements("".join(lines)) if line in _span(node)]
    simple = [node for node in statements if not hasattr(node, "body") and not isinstance(node, ast.Match)]
    # Of several on one line, one that only stores a literal made no call.
    computing = [node for node in simple if not isinstance(getattr(node, "value", None), ast.Constant)]
    if len(computing) != 1:
        return {line: lines[line - 1].rstrip()}
    near = [number for number in _span(computing[0]) if abs(number - line) <= _LONGEST_STATEMENT // 2]
    return _text_of(computing[0], lines, near)


def _text_of(statement: ast.stmt, lines: Sequence[str], numbers: Iterable[int]) -> dict[int, str]:
    """These lines of it, less any other statement behind a semicolon."""
    texts = {}
    for number in numbers:
        text = lines[number - 1].rstrip().encode()  # The columns count bytes.
        if number == statement.end_lineno and text[statement.end_col_offset :].lstrip().startswith(b";"):
            text = text[: statement.end_col_offset]
        if number == statement.lineno and b";" in text[: statement.col_offset]:
            indent = text.removesuffix(text.lstrip())
            text = indent + text[statement.col_offset :]
        texts[number] = text.decode()
    return texts


def _constructors(place: Place, lines: Sequence[str]) -> list[ast.stmt]:
    """A layer's arguments stand where its class builds it or its container, which is where a fix goes.

    Of a constructor's branches, the layer's class may tell which one ran. Else each is quoted.
    """
    line = place.line or 0
    classes = [node for node in _statements("".join(lines)) if isinstance(node, ast.ClassDef)]
    owners = [owner for owner in classes if line in _span(owner)][-1:]
    for owner in owners:  # the list grows by the base classes that this file defines
        owners += [x for x in classes if x.name in map(ast.unparse, owner.bases) and x not in owners]
    *outer, last = place.module.split(".")
    # A member of a container is often called in a loop, where the line does not name it.
    names = [name for name in (last, *reversed(outer)) if re.search(rf"self\.{re.escape(name)}\b", lines[line - 1])]
    for name in names or (outer[-1:] if last.isdigit() and place.op.rpartition(".")[2][:1].isupper() else []):
        for owner in owners:
            if found := [node for node in ast.walk(owner) if _builds(node, f"self.{name}")]:
                # Another method may replace the layer, and is seldom called.
                first = [x for x in owner.body if isinstance(x, ast.FunctionDef) and x.name == "__init__"]
                found = [node for node in found if first and node.lineno in _span(first[0])] or found
                named = [node for node in found if f"{place.op.rpartition('.')[2]}(" in ast.unparse(node)]
                return (named or found)[:_MOST_CONSTRUCTORS]
    return []


def _builds(node: ast.AST, target: str) -> TypeGuard[ast.stmt]:
    """`self.conv = None` in the other branch builds nothing."""
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return False
    stored = (ast.unparse(x) for x in ast.walk(node) if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store))
    return target in stored and any(isinstance(x, ast.Call) for x in ast.walk(node))


@lru_cache(maxsize=8)
def _statements(source: str) -> list[ast.stmt]:
    """An inner one follows its outer one."""
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except (SyntaxError, ValueError):  # a notebook's cell, or a file that was edited since it ran
        return []


def _span(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
