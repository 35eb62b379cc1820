"""How the page finds a place's source lines in a report's details."""

from pathlib import PurePath

from onnxdiff.capture.records import Place


def source_key(side: str, place: Place) -> str:
    """It holds no folder, since a saved report's paths depend on where it was written."""
    return f"{side} {PurePath(place.file or '').name}:{place.line} {place.module} {place.op}"
