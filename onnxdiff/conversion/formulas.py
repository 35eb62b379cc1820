"""How one entry of A is made of B's: a transform in which B's keys stand in «quotes», so that formulas nest as text."""

import re
from collections.abc import Mapping, Sequence
from urllib.parse import quote, unquote

import numpy as np

from onnxdiff.conversion.transforms import source_names, transformed
from onnxdiff.storage.lazy import LazyTensor

Formula = str
_KEY = re.compile("«(.*?)»")
NUMBER = re.compile(r"(?<![^._«])(?:0|[1-9]\d*)(?![^._»])|(?<=»\[)\d+(?=[,\]])", re.ASCII)
"""A layer's number in a key, or the index that takes one expert from a stack."""
ANY_NUMBER = "\0"
"""Takes the place of a number, to group keys. Unlike a printable sign, it is in no layer's name."""


def entry(key: str) -> Formula:
    """The formula that copies this key. What would end the quotes is escaped as in a URL."""
    escaped = re.sub("[«»%\n]", lambda found: quote(found[0]), key)
    return f"«{escaped}»"


def sources_of(formula: Formula) -> list[str]:
    return list(dict.fromkeys(map(unquote, _KEY.findall(formula))))


def without_indices(formula: Formula) -> Formula:
    """What the formulas for all the members of one stack have in common."""
    return re.sub(r"(?<=»\[)\d+", ANY_NUMBER, formula)


def is_copy(formula: Formula) -> bool:
    return formula.count("«") == 1 and bool(_KEY.fullmatch(formula))


def is_rearranged(formula: Formula) -> bool:
    """Whether it is one whole entry, at most transposed or reshaped."""
    return bool(re.fullmatch(r"«[^»]*»(\.T|\.reshape\([^a-z]*\))?", formula))


def transform_of(formula: Formula) -> str:
    sources = sources_of(formula)
    names = dict(zip(sources, source_names(len(sources)), strict=True))
    return _KEY.sub(lambda found: names[unquote(found[1])], formula)


def substituted(formula: Formula, formulas: Mapping[str, Formula]) -> Formula:
    """With some of its keys replaced by what they stand for."""

    def replacement(found: re.Match[str]) -> Formula:
        inner = formulas.get(unquote(found[1]), found[0])
        return inner if is_copy(inner) or is_copy(formula) else f"({inner})"

    return _KEY.sub(replacement, formula)


def evaluated(formula: Formula, tensors: Mapping[str, np.ndarray]) -> LazyTensor:
    return transformed(transform_of(formula), [LazyTensor.of(tensors[key]) for key in sources_of(formula)], {})


def called(formula: Formula, method: str, numbers: Sequence[int]) -> Formula:
    return f"{formula}.{method}({', '.join(map(str, numbers)) or '()'})"


def reshaped(formula: Formula, shape: Sequence[int], wanted: Sequence[int]) -> Formula:
    return formula if tuple(shape) == tuple(wanted) else called(formula, "reshape", wanted)


def transposed(formula: Formula, axes: Sequence[int]) -> Formula:
    if list(axes) == sorted(axes):
        return formula
    return f"{formula}.T" if len(axes) == 2 else called(formula, "transpose", axes)
