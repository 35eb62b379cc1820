"""Short messages for failures in the user's code: the cause, their own line, and what to do."""

import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import FrameType

from onnxdiff.capture.registry import converter_names
from onnxdiff.errors import OnnxdiffError
from onnxdiff.files import shown_path

_LONGEST_CAUSE = 600


def user_error(summary: str, error: BaseException, advice: str) -> OnnxdiffError:
    """Put `error` into words, with the innermost line of the user's own code that it passed through."""
    lines = [f"{summary}: {cause_of(error)}"]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append(f"  at {shown_path(error.filename)}:{error.lineno}: {(error.text or '').strip()}")
    elif own := [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]:
        lines.append(f"  at {shown_path(own[-1].filename)}:{own[-1].lineno}: {own[-1].line}")
    return OnnxdiffError("\n".join([*lines, advice]))


def cause_of(error: BaseException) -> str:
    """The exception's type and text on one line, without the pointers into a framework's C++ sources."""
    if isinstance(error, SystemExit):
        return f"it called sys.exit({error.code!r})"
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    text = re.sub(r"\[Hint:.*|\(at \S+:\d+\)", "", text.rpartition("Error Message Summary:")[2])
    text = " ".join(text.split()).lstrip("- ")
    return f"{type(error).__name__}: {text[:_LONGEST_CAUSE]}{'...' * (len(text) > _LONGEST_CAUSE)}".rstrip(": ")


def user_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """`file:line` of the first of these frames that is the user's own."""
    files = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next((f"{shown_path(file)}:{line}" for file, line in files if _is_users(file)), None)


@cache
def _is_users(file: str) -> bool:
    parts = Path(file).parts
    converters = {f"onnxdiff_{name}" for name in converter_names()}
    ours_or_pythons = (f"{Path(__file__).parents[1]}{os.sep}", f"{sysconfig.get_path('stdlib')}{os.sep}", "<")
    return not file.startswith(ours_or_pythons) and {"site-packages", "dist-packages", *converters}.isdisjoint(parts)
