"""Find where two models differ, whose fault it is and how to fix it."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxdiff.errors import OnnxdiffError

if TYPE_CHECKING:
    from onnxdiff.commands.api import capture, check, compare, explain, search
    from onnxdiff.commands.record import record
    from onnxdiff.core.report import Finding
    from onnxdiff.report.model import Report

__all__ = ["Finding", "OnnxdiffError", "Report", "capture", "check", "compare", "explain", "record", "search"]

# ONNX Runtime reads this when it is imported, which an exporter or a model file may do before we do.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported at first use, so that `import onnxdiff` and `onnxdiff --help` load no heavy library.
_HOMES = {
    "Finding": "onnxdiff.core.report",
    "Report": "onnxdiff.report.model",
    **dict.fromkeys(("capture", "check", "compare", "explain", "search"), "onnxdiff.commands.api"),
    "record": "onnxdiff.commands.record",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("onnxdiff")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'onnxdiff' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
