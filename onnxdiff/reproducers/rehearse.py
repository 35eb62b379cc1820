"""A program that runs reproducers one after another, and leaves what each gave beside its folder."""

import runpy
import sys
from pathlib import Path

import numpy as np


def rehearse(script: Path) -> None:
    outcome = {}
    try:
        outcome["a"], outcome["b"], _ = runpy.run_path(str(script))["results"]()
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        outcome["status"] = ending.code
    except Exception as error:
        outcome["error"] = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
    draft = script.parent.with_suffix(".draft.npz")
    np.savez(draft, **outcome)
    draft.replace(script.parent.with_suffix(".npz"))


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        rehearse(Path(argument))
