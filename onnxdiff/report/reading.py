"""A `Report` from its JSON. Fields that this version does not know are passed over."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from onnxdiff.core.report import Report
from onnxdiff.errors import OnnxdiffError
from onnxdiff.report.json_view import FORMAT

_hints = cache(get_type_hints)


def read_report(path: Path) -> Report:
    try:
        return from_json(path.read_bytes())
    except FileNotFoundError as error:
        raise OnnxdiffError(f"The report {path} does not exist. Write one with --json {path}.") from error
    except OSError as error:
        raise OnnxdiffError(
            f"Cannot read the report {path}: {error.strerror}. Give a file that --json wrote."
        ) from error
    except (ValueError, TypeError, RecursionError) as error:
        raise OnnxdiffError(f"Cannot read the report {path}: {error}. Give a file that --json wrote.") from error


def from_json(text: str | bytes) -> Report:
    """The inverse of `Report.to_json`. Raises `ValueError` or `TypeError` for anything else."""
    document = json.loads(text)
    found = document.get("format") if isinstance(document, dict) else None
    if found != FORMAT:
        raise ValueError(f"its format is {found}, and this version of onnxdiff reads format {FORMAT}")
    report: Report = _typed(Report, document, "report")
    if any(x.region is not None and not 0 <= x.region < len(report.regions) for x in report.findings + report.notes):
        raise ValueError("a finding refers to a region that is not there")
    return report


def _typed(kind: Any, item: Any, where: str) -> Any:
    """Led by the annotations, so that a new field of the report needs no code here."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        if item is None and NoneType in arguments:
            return None
        *others, last = (option for option in arguments if option is not NoneType)
        for option in others:
            try:
                return _typed(option, item, where)
            except ValueError:
                continue
        return _typed(last, item, where)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(item, dict):
        if missing := [x.name for x in fields(kind) if x.name not in item and _is_required(x)]:
            raise ValueError(f"{where} has no {missing[0]}")
        hints, names = _hints(kind), [field.name for field in fields(kind) if field.name in item]
        return kind(**{name: _typed(hints[name], item[name], f"{where}.{name}") for name in names})
    if origin is Mapping and isinstance(item, dict):
        return {_typed(arguments[0], k, where): _typed(arguments[1], v, f"{where}.{k}") for k, v in item.items()}
    if origin is tuple and isinstance(item, list):
        kinds = [arguments[0]] * len(item) if arguments[-1] is ... else arguments
        return tuple(_typed(each, x, f"{where}[{n}]") for n, (each, x) in enumerate(zip(kinds, item, strict=True)))
    if kind is float and (type(item) is int or item in ("inf", "-inf", "nan")):
        return float(item)
    if kind is Any or type(item) is kind or (origin is Literal and item in arguments):
        return item
    raise ValueError(f"{where} cannot be {item!r:.60}")


def _is_required(field: Field[Any]) -> bool:
    return field.default is MISSING and field.default_factory is MISSING
