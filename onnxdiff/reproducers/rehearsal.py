"""Run the drafts in one fresh process, and say which of them do not show what the replays showed."""

import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from onnxdiff.reproducers import rehearse
from onnxdiff.reproducers.measuring import Measurement, within
from onnxdiff.reproducers.script import SCRIPT

_SECONDS_TO_START = 120
_SECONDS_EACH = 5
_MOST_STARTS = 4
_LONGEST_ERROR = 200


def failures(drafts: Mapping[Path, Measurement | None]) -> dict[Path, str]:
    """The reason for each draft that cannot be offered. Their parent folder is used as scratch space."""
    failed: dict[Path, str] = {}
    waiting = list(drafts)
    for _ in range(_MOST_STARTS):
        if waiting:
            run_scripts([folder / SCRIPT for folder in waiting])
        waiting = [folder for folder in waiting if not folder.with_suffix(".npz").exists()]
        if waiting:
            failed[waiting.pop(0)] = "its script crashed or ran out of time"
    failed |= dict.fromkeys(waiting, "too many scripts before it crashed")
    reasons = {folder: failed.get(folder) or _fault(folder, expected) for folder, expected in drafts.items()}
    return {folder: reason for folder, reason in reasons.items() if reason}


def run_scripts(scripts: list[Path]) -> None:
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(
            [sys.executable, rehearse.__file__, *scripts],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_SECONDS_TO_START + _SECONDS_EACH * len(scripts),
            check=False,
        )


def _fault(folder: Path, expected: Measurement | None) -> str | None:
    with np.load(folder.with_suffix(".npz")) as outcome:
        if "error" in outcome:
            return str(outcome["error"])[:_LONGEST_ERROR]
        # A call that is spelt wrongly would exit with 1 too, and for ever.
        if expected and not all(within(outcome[side], getattr(expected, side), expected.tolerance) for side in "ab"):
            return "its script does not compute what the model does, which may depend on a setting around the calls"
    return None
