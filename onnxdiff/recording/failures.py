"""Short messages for failures in the user's code: the cause, their own line, and what to do."""

import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

from onnxdiff.core.files import library_folder, shown_path
from onnxdiff.errors import OnnxdiffError
from onnxdiff.recording.places import PLUMBING

_LONGEST_CAUSE = 600
_NO_MODELS = PLUMBING | {"onnx", "onnxruntime", "onnxscript", "onnx_ir", "paddle2onnx", "sympy"}
"""The exporters run in a worker too."""
_NO_MEMORY = r"(?i)out of memory|can.t allocate memory|ResourceExhausted"
_NO_KERNEL = (
    r"kernel.* is not registered",  # Paddle
    r"\" not implemented for '",  # torch, for a dtype
    r"Could not run '.*' with arguments from the '.*' backend",  # torch, for a device
)


def user_error(summary: str, error: BaseException, advice: str) -> OnnxdiffError:
    """Put `error` into words, with the innermost line of the user's own code that it passed through."""
    return OnnxdiffError("\n".join([f"{summary}: {cause_of(error)}", *user_line(stack_of(error)), advice]))


def stack_of(error: BaseException) -> list[tuple[str, int | None]]:
    stack = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        stack.append((error.filename, error.lineno))
    return stack


def cause_of(error: BaseException) -> str:
    """The exception's type and text on one line, without the pointers into a framework's C++ sources."""
    if isinstance(error, SystemExit):
        return f"it called sys.exit({error.code!r})"
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    text = re.sub(r"\[Hint:.*|\(at \S+:\d+\)", "", text.rpartition("Error Message Summary:")[2])
    text = " ".join(text.split()).lstrip("- ")
    return f"{type(error).__name__}: {text[:_LONGEST_CAUSE]}{'...' * (len(text) > _LONGEST_CAUSE)}".rstrip(": ")


def missing_kernel(error: BaseException) -> str | None:
    """The advice, if the framework says that it cannot run a call in this dtype or on this device."""
    if not any(re.search(words, str(error)) for words in _NO_KERNEL):
        return None
    return "The framework has no kernel for that call in this dtype on this device. Choose another dtype or device."


def is_of_the_machine(error: BaseException, dtypes: Iterable[str]) -> bool:
    """Whether the same code may well run elsewhere: with more memory, another package, or a GPU for these dtypes."""
    if isinstance(error, ImportError | OSError | MemoryError | SystemExit) or re.search(_NO_MEMORY, str(error)):
        return True
    return missing_kernel(error) is not None and any(re.match("b?float(16|8)", dtype) for dtype in dtypes)


def user_line(stack: Sequence[tuple[str, int | None]], words: str = "at") -> list[str]:
    """A message's lines: the innermost frame of the user's own code, and of an installed model that it has called."""
    frames = [frame for frame in stack if _is_model_code(frame[0])]
    own = [frame for frame in frames if library_folder(frame[0]) is None]
    return [
        f"  {words} {shown_path(file)}:{line}: {linecache.getline(file, line or 0).strip()}"
        for file, line in dict.fromkeys(own[-1:] + frames[-1:])
    ]


def _is_model_code(file: str) -> bool:
    path = Path(file)
    in_converter = path.parent.name.startswith("onnxdiff_") and path.with_name("__init__.py").exists()
    if in_converter or file.startswith((f"{Path(__file__).parents[1]}{os.sep}", "<")):
        return False
    if (folder := library_folder(path)) is None:
        return not path.is_relative_to(sysconfig.get_path("stdlib"))
    parts = path.relative_to(folder).parts
    return parts[0].removesuffix(".py") not in _NO_MODELS or "models" in parts
