"""Short messages for failures in the user's code: the cause, their own line, and what to do."""

import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path

from onnxdiff.core.files import shown_path
from onnxdiff.errors import OnnxdiffError

_LONGEST_CAUSE = 600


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


def user_line(stack: Sequence[tuple[str, int | None]]) -> list[str]:
    """A message's line on the innermost frame of the user's own code, or else of a model zoo, if there is one."""
    frames = [frame for frame in stack if _is_users(frame[0])]
    frames = frames or [frame for frame in stack if "models" in Path(frame[0]).parts]
    return [
        f"  at {shown_path(file)}:{line}: {linecache.getline(file, line or 0).strip()}" for file, line in frames[-1:]
    ]


def _is_users(file: str) -> bool:
    if file.startswith((f"{Path(__file__).parents[1]}{os.sep}", f"{sysconfig.get_path('stdlib')}{os.sep}", "<")):
        return False
    in_converter = Path(file).parent.name.startswith("onnxdiff_") and Path(file).with_name("__init__.py").exists()
    return not in_converter and {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
