"""How one entry of A is made of B's: a transform in which B's keys stand in «quotes», so that formulas nest as text."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from onnxdiff.conversion.transforms import source_names, transformed
from onnxdiff.storage.lazy import LazyTensor

Formula = str
_KEY = re.compile("«(.*?)»")
NUMBER = re.compile(r"(?<![^._«])(?:0|[1-9]\d*)(?![^._»])|(?<=»\[)\d+(?=[,\]])")
"""A layer's number in a key, or the index that takes one expert from a stack."""


def entry(key: str) -> Formula:
    return f"«{key}»"


def sources_of(formula: Formula) -> list[str]:
    return list(dict.fromkeys(_KEY.findall(formula)))


def is_copy(formula: Formula) -> bool:
    return formula.count("«") == 1 and bool(_KEY.fullmatch(formula))


def is_rearranged(formula: Formula) -> bool:
    """Whether it is one whole entry, at most transposed or reshaped."""
    return bool(re.fullmatch(r"«[^»]*»(\.T|\.reshape\([^a-z]*\))?", formula))


def transform_of(formula: Formula) -> str:
    sources = sources_of(formula)
    names = dict(zip(sources, source_names(len(sources)), strict=True))
    return _KEY.sub(lambda found: names[found[1]], formula)


def substituted(formula: Formula, formulas: Mapping[str, Formula]) -> Formula:
    """With some of its keys replaced by what they stand for."""

    def replacement(found: re.Match[str]) -> Formula:
        inner = formulas.get(found[1], found[0])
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
