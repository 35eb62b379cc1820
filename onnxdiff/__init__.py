"""Find where two models differ, whose fault it is and how to fix it."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from onnxdiff.errors import OnnxdiffError

if TYPE_CHECKING:
    from onnxdiff.api import compare
    from onnxdiff.checking.api import check
    from onnxdiff.explaining.api import explain
    from onnxdiff.report.model import Finding, Report
    from onnxdiff.stored.capturing import capture
    from onnxdiff.stored.loop import record

__all__ = ["Finding", "OnnxdiffError", "Report", "capture", "check", "compare", "explain", "record"]

# Imported at first use, so that `import onnxdiff` and `onnxdiff --help` load no heavy library.
_HOMES = {
    "Finding": "onnxdiff.report.model",
    "Report": "onnxdiff.report.model",
    "capture": "onnxdiff.stored.capturing",
    "check": "onnxdiff.checking.api",
    "compare": "onnxdiff.api",
    "explain": "onnxdiff.explaining.api",
    "record": "onnxdiff.stored.loop",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("onnxdiff")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'onnxdiff' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `capture` would otherwise put it in the place of the function.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
