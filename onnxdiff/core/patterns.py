"""What a pattern of `--ignore` or `--only` names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place

_MARGIN = 32
"""In calls. The matcher finds its way in that many, and a difference is followed for fewer to see if it cancels."""


def covers(pattern: str, place: Place) -> bool:
    """A pattern names a module, with everything inside it, or an operation."""
    return covers_path(pattern, place.module) or any(
        fnmatchcase(op, pattern) for op in (place.op, short_name(place.op))
    )


def covers_path(pattern: str, path: str) -> bool:
    return bool(path) and (fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*"))


def in_or_near(patterns: Sequence[str], places: Sequence[Place]) -> set[int]:
    """The calls around those named. All, where a pattern names none: it then speaks of the other side, or an output."""
    named = [[index for index, place in enumerate(places) if covers(pattern, place)] for pattern in patterns]
    if not named or not all(named):
        return set(range(len(places)))
    return {near for indices in named for index in indices for near in range(index - _MARGIN, index + _MARGIN + 1)}
