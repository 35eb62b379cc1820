"""A `Report` from its JSON. Fields that this version does not know are passed over."""

import json
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from onnxdiff.core.report import ReportData
from onnxdiff.errors import OnnxdiffError
from onnxdiff.report.json_view import FORMAT
from onnxdiff.report.model import Report

_READER = TypeAdapter(ReportData)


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
    try:
        report = Report(**vars(_READER.validate_python(document)))
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if any(x.region is not None and not 0 <= x.region < len(report.regions) for x in report.findings + report.notes):
        raise ValueError("a finding refers to a region that is not there")
    if any(x.finding is not None and not 0 <= x.finding < len(report.findings) for x in report.regions):
        raise ValueError("a region refers to a finding that is not there")
    return report
