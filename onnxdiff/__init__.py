"""Find where two models differ, whose fault it is and how to fix it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxdiff.errors import OnnxdiffError

if TYPE_CHECKING:
    from onnxdiff.api import compare
    from onnxdiff.report.model import Finding, Report

__all__ = ["Finding", "OnnxdiffError", "Report", "compare"]

# Imported at first use, so that `import onnxdiff` and `onnxdiff --help` load no heavy library.
_HOMES = {"Finding": "onnxdiff.report.model", "Report": "onnxdiff.report.model", "compare": "onnxdiff.api"}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("onnxdiff")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'onnxdiff' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
