"""A program that runs reproducers one after another, and leaves what each gave beside its folder."""

import signal
import sys
from pathlib import Path
from typing import Any

import numpy as np


def run_script(script: Path) -> None:
    variables: dict[str, Any] = {"__name__": "__main__", "__file__": str(script)}
    outcome: dict[str, Any] = {"error": "its script does not show it"}
    try:
        exec(compile(script.read_bytes(), script, "exec"), variables)
    except SystemExit:
        outcome = {name: variables[name] for name in ("a", "b", "tolerance")}
    except Exception as error:
        outcome["error"] = f"its script fails with {type(error).__name__}: {str(error).strip()}".splitlines()[0]
    draft = script.parent.with_suffix(".draft.npz")
    np.savez(draft, **outcome)
    draft.replace(script.parent.with_suffix(".npz"))


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        for fault in (signal.SIGSEGV, signal.SIGABRT):
            signal.signal(fault, signal.SIG_DFL)  # A framework's own handler can hang on a broken heap.
        run_script(Path(argument))
