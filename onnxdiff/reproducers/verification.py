"""Run the drafts in one fresh process, and check that each shows what the replays showed."""

import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from onnxdiff.reproducers import script_runner
from onnxdiff.reproducers.measuring import Measurement, within
from onnxdiff.reproducers.script import SCRIPT

_SECONDS_TO_START = 120
_SECONDS_EACH = 5
_MOST_STARTS = 4
_SCRIPTS_FOR_A_START = 5
_LONGEST_ERROR = 200


def verified_scripts(
    drafts: Mapping[Path, Measurement | None], python: Path | None = None
) -> dict[Path, Measurement | str]:
    """What each script gave, or why it cannot be offered. The drafts' parent folder is used as scratch space."""
    failed: dict[Path, str] = {}
    waiting = list(drafts)
    for _ in range(_MOST_STARTS + len(drafts) // _SCRIPTS_FOR_A_START):
        if waiting:
            run_scripts([folder / SCRIPT for folder in waiting], python)
        waiting = [folder for folder in waiting if not folder.with_suffix(".npz").exists()]
        if waiting:
            failed[waiting.pop(0)] = "its script crashed or ran out of time"
    failed |= dict.fromkeys(waiting, "too many scripts before it crashed")
    return {folder: failed.get(folder) or _outcome(folder, expected) for folder, expected in drafts.items()}


def run_scripts(scripts: list[Path], python: Path | None = None) -> None:
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(
            [python or sys.executable, script_runner.__file__, *scripts],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_SECONDS_TO_START + _SECONDS_EACH * len(scripts),
            check=False,
        )


def _outcome(folder: Path, expected: Measurement | None) -> Measurement | str:
    with np.load(folder.with_suffix(".npz")) as outcome:
        if "error" in outcome:
            return str(outcome["error"])[:_LONGEST_ERROR]
        found = Measurement(outcome["a"], outcome["b"], outcome["b"].shape, outcome["tolerance"])
    # A call that is spelt wrongly would exit with 1 too, and for ever.
    if expected and not all(within(getattr(found, x), getattr(expected, x), expected.tolerance) for x in "ab"):
        return "its script does not compute what the model does, which may depend on a setting around the calls"
    return found
