"""The report as JSON, in format 1."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from onnxdiff.core.files import shown_path
from onnxdiff.core.place import Place
from onnxdiff.core.report import ReportData

FORMAT = 1


def to_json(report: ReportData) -> str:
    """Strict JSON: a number that is not finite is written as the string "inf", "-inf" or "nan"."""
    dump = partial(json.dumps, ensure_ascii=False, allow_nan=False)
    plain = {"format": FORMAT, **_plain(replace(report, details=None))}
    plain["details"] = plain.pop("details")
    text = dump(plain, indent=1)
    # The details are the last field. Nobody reads them, and indenting would triple their size.
    details = dump(report.details and dict(report.details), separators=(",", ":"))
    return text.removesuffix("null\n}") + details + "\n}\n"


def _plain(item: Any) -> Any:
    if isinstance(item, Place) and item.file:
        item = replace(item, file=shown_path(item.file))
    if is_dataclass(item):
        return {x.name: _plain(getattr(item, x.name)) for x in fields(item) if not x.metadata.get("private")}
    if isinstance(item, Mapping):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, tuple | list):
        return [_plain(value) for value in item]
    if isinstance(item, np.generic):
        return _plain(item.item())
    if isinstance(item, float) and not math.isfinite(item):
        return str(item)
    return item
