"""What `--patch` must know of a model that was built from source files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Line = tuple[str, int]
"""A file's real path, and a line's number."""
Parameters = Mapping[str, Any]
"""A function's parameters in order, with their defaults. Ellipsis stands for none, or one that is no plain value."""


@dataclass(frozen=True)
class Survey:
    framework: str
    files: frozenset[str]
    """The real paths of the user's own modules. No installed library is among them."""
    built_at: Mapping[str, tuple[Line, ...]]
    """For each layer, by its dotted path, the user's lines that were running when it was built, the innermost first."""
    names: Mapping[str, Parameters | None]
    """The framework's layers, functions and tensor methods, by their dotted names. None where there is no signature."""
