"""Where in a model a call was made."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Place:
    """Where a call was made: the innermost layer's dotted path, and the innermost frame of the user's own code."""

    module: str
    op: str
    file: str | None
    line: int | None


def short_location(place: Place) -> str:
    return f"{Path(place.file).name}:{place.line}" if place.file and place.line else place.module or "the model"


def is_inside(module: str, outer: str) -> bool:
    return f"{module}.".startswith(f"{outer}.")
