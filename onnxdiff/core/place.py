"""Where in a model a call was made."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """Where a call was made: the innermost layer's dotted path, and the innermost frame of the user's own code."""

    module: str
    op: str
    file: str | None
    line: int | None
