"""Whether two captures give the findings of a live run, for the cases of a group that do not sync weights.

python benchmarks/parity.py CASES GROUP
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from runpy import run_path

import numpy as np

import onnxdiff


def findings(report: onnxdiff.Report) -> list[tuple[object, ...]]:
    return [(each.cause, each.phase, each.side, each.a, each.b) for each in report.findings]


def live_and_captured(case: dict) -> tuple[onnxdiff.Report, onnxdiff.Report]:
    _, *names = case["args"][:3]
    files = [file for flag, file in zip(case["args"], case["args"][1:], strict=False) if flag == "--input"]
    shapes, random = case.get("random_inputs", {}), np.random.default_rng(0)
    inputs = [random.random(shapes[file], dtype="float32") if file in shapes else np.load(file) for file in files]
    models = [run_path(f"{name}.py")["build"]() for name in names]
    stored = [onnxdiff.capture(model, inputs, side) for model, side in zip(models, "ab", strict=True)]
    return onnxdiff.compare(*models, inputs), onnxdiff.compare(*stored)


def main(cases: Path, group: str) -> None:
    for path in sorted(cases.resolve().glob("*/case.json")):
        case = json.loads(path.read_text())
        if case["group"] != group or "--sync-weights" in case["args"]:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(shutil.copytree(path.parent, Path(scratch, "case"), copy_function=shutil.copyfile))
            Path().chmod(0o755)
            live, captured = live_and_captured(case)
            same = (live.verdict, findings(live)) == (captured.verdict, findings(captured))
            print("same" if same else "DIFFERENT", path.parent.name, f"{captured.coverage.not_judged} not judged")
            print("" if same else f"{live}\n{captured}\n", end="", flush=True)
            os.chdir(cases.anchor or "/")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
