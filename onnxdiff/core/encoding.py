"""What the writer of a report's details and the page that reads them agree on."""

import math
from pathlib import PurePath

from onnxdiff.core.place import Place


def source_key(side: str, place: Place) -> str:
    """It holds no folder, since a saved report's paths depend on where it was written."""
    return f"{side} {PurePath(place.file or '').name}:{place.line} {place.module} {place.op}"


def short_number(number: float | None) -> float | str | None:
    """As strict JSON, in four digits. An error just past its bound keeps all of them, so as to stay past it."""
    if number is None:
        return None
    if not math.isfinite(number):
        return str(float(number))
    return float(number) if 1 < number < 1.001 else float(f"{number:.4g}")
