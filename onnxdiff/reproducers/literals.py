"""Recorded values as Python source. Whatever a user wrote ends up in a string or a comment, never as code."""

import json
import keyword
import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from onnxdiff.core.text import printable
from onnxdiff.reproducers.scene import NoReproducer

WIDTH = 112


class Code(str):
    """Source that was generated here, as opposed to a string among the arguments."""


def literal(value: Any) -> str:
    match value:
        case Code():
            return value
        case str():
            return json.dumps(value) if value.isascii() else repr(value)
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case list() | tuple():
            return f"[{', '.join(map(literal, value))}]"
        case dict():
            return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    return repr(value)


def index(value: Any) -> str:
    """One entry of a subscript. Slices are recorded as text."""
    if isinstance(value, str) and not isinstance(value, Code):
        if not re.fullmatch(r"\.\.\.|(-?\d*:){1,2}-?\d*", value):
            raise NoReproducer("a slice in it has computed bounds")
        return value
    return literal(value)


def identifier(name: str) -> str:
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise NoReproducer(f"{name!r} is no name that a script can use")
    return name


def comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(printable(text), WIDTH, break_long_words=False)]


def invocation(function: str, arguments: Sequence[str]) -> str:
    """On one line if it fits, and else with the arguments filling indented lines."""
    flat = f"{function}({', '.join(arguments)})"
    if len(flat) <= WIDTH - 16:
        return flat
    lines = ["   "]
    for argument in arguments:
        if lines[-1].strip() and len(lines[-1]) + len(argument) > WIDTH - 16:
            lines.append("   ")
        lines[-1] += f" {argument},"
    return "\n".join([f"{function}(", *lines, ")"])
