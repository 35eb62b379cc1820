"""Find the line of the user's own code that is running."""

import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

from onnxdiff.core.registry import converter_names

PLUMBING = frozenset({"onnxdiff", *converter_names(), "numpy", "decorator", "wrapt"})
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def user_line(framework: str, outermost: CodeType) -> tuple[str | None, int | None]:
    """The innermost frame of model code, not looking past `outermost`. A model zoo's files count as model code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not outermost:
        if is_model_frame(frame, framework):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None, None


def is_model_frame(frame: FrameType, framework: str) -> bool:
    return _is_model_code(frame.f_code.co_filename, frame.f_globals.get("__name__") or "", framework)


@cache
def _is_model_code(file: str, module: str, framework: str) -> bool:
    package, *inner = module.split(".")
    if package in PLUMBING or package in (framework, f"onnxdiff_{framework}"):
        return "models" in inner
    if file.startswith("<frozen"):
        return False
    return not (package in sys.stdlib_module_names and Path(file).is_relative_to(_STANDARD_LIBRARY))
