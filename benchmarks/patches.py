"""Plant one seeded fault in a port's source, run `--patch`, apply the diff with git, and judge the result natively."""

import argparse
import importlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from mutants import seeds
from mutation.truth import gap
from patch_mutants.faults import FAULTS, planted
from patch_mutants.models import MODELS

import onnxdiff
from onnxdiff.commands.options import Options, Request
from onnxdiff.commands.patch import with_patch
from onnxdiff.commands.skeleton import execute, report_of
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.registry import load_converter
from onnxdiff.sides.patched import importing, noting_lines
from onnxdiff.sides.subject import Subject

EQUAL, DIFFERENT = 1e-6, 1e-5
"""Float32 gaps to the port without the fault, relative to the outputs' size. A mutant must reach the second."""
OTHER = {"paddle": "torch", "torch": "paddle"}


@contextmanager
def built(folder: Path, name: str, framework: str, texts=None):
    """The model of these files, whose modules are forgotten afterwards."""
    converter = load_converter(framework)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        with converter.prepare(), importing(texts or {}), noting_lines(converter):
            model = importlib.import_module(f"{name}_model").build()
        yield model
    finally:
        sys.path.remove(str(folder))
        for module in [each for each in sys.modules if each.startswith(f"{name}_")]:
            del sys.modules[module]


def outputs(folder: Path, framework: str, inputs: list[np.ndarray]) -> list[np.ndarray] | None:
    """Of the port, run by its framework alone, with weights that depend only on their order. None if it raises."""
    library = importlib.import_module(framework)
    tensor = library.to_tensor if framework == "paddle" else library.tensor
    try:
        with built(folder, "port", framework) as model:
            model.eval()
            state, draw = model.state_dict(), np.random.default_rng(0)
            for name, value in state.items():
                if value.ndim:
                    array = draw.standard_normal(tuple(value.shape)).astype("float32") / 2
                    state[name] = tensor(np.abs(array) + 0.1 if "var" in name else array)
            (model.set_state_dict if framework == "paddle" else model.load_state_dict)(state)
            return [model(tensor(x)).detach().numpy() for x in inputs]
    except Exception:
        return None


def distance(right: list[np.ndarray], got: list[np.ndarray] | None) -> float:
    if got is None or [x.shape for x in got] != [x.shape for x in right]:
        return np.inf
    return float(np.nan_to_num(gap(right, got), nan=np.inf, posinf=np.inf))


def write(folder: Path, sources: dict[str, str]) -> None:
    for file, text in sources.items():
        (folder / file).write_text(text)


def patched_here(folder: Path, framework: str, x: np.ndarray):
    """What `--patch` does, with both models in this process, so that the frameworks are imported once."""
    options = Options(sync_weights=True, patch=folder / "fix.diff", details=False)

    def run(request: Request):
        texts = request.subjects["a"].model.patched
        with built(folder, "reference", OTHER[framework]) as b:
            pass
        with built(folder, "port", framework, texts) as a:
            live = replace(request, subjects={"a": Subject(a), "b": Subject(b)})
            live = replace(live, look_at=lambda sides: request.look_at({"a": sides["a"]}))
            return execute(replace(live, options=replace(request.options, patch=None)))

    subjects = {"a": options.subject("a", folder / "port_model.py"), "b": Subject(None)}
    return report_of(with_patch(Request("compare", subjects, options, Inputs((x,))), run, report_of))


def patched_in_workers(folder: Path, framework: str, x: np.ndarray):
    models = folder / "port_model.py", folder / "reference_model.py"
    return onnxdiff.compare(*models, x, sync_weights=True, patch=folder / "fix.diff")


def trial(seed: int, folder: Path, patched) -> dict:
    draw = random.Random(seed)
    name, framework = list(MODELS)[seed % len(MODELS)], draw.choice(list(OTHER))
    model = MODELS[name]
    sources, inputs = model.sources(framework, "port"), [model.input(1), model.input(2, batch=3)]
    write(folder, sources | model.sources(OTHER[framework], "reference"))
    right, before = outputs(folder, framework, inputs), 0.0
    while before < DIFFERENT:
        fault = draw.choice(FAULTS)
        write(folder, mutant := planted(sources, fault, draw) or sources)
        before = distance(right, got := outputs(folder, framework, inputs))
    [line, *_] = (x for file in sources for x in mutant[file].splitlines() if x not in sources[file].splitlines())
    row = {"seed": seed, "model": name, "port": framework, "fault": fault.__name__, "raises": got is None}
    row["line"] = line.strip()
    try:
        report = patched(folder, framework, model.input(0))
    except Exception as error:  # as where the port cannot even be built
        return row | {"outcome": "not compared", "report": str(error)}
    diff = (folder / "fix.diff").read_text()
    if diff:
        subprocess.run(["git", "apply", folder / "fix.diff"], cwd=report.patch.folder, check=True)
    after, matches = distance(right, outputs(folder, framework, inputs)), report.patch.verdict == "match"
    if matches:
        outcome = "match" if after <= EQUAL else "false match" if diff else "not found"
    else:
        outcome = "unchanged" if not diff else "worse" if after > before else "partly"
    return row | {"outcome": outcome, "gaps": [before, after], "report": f"{report}\n{diff}", "diff": diff}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seeds, help="such as 0:100, or 17")
    parser.add_argument("--log", type=Path, help="a JSON line for each mutant; seeds that it holds are not run again")
    parser.add_argument("--workers", action="store_true", help="run the models in workers, as the command does")
    options = parser.parse_args()
    sys.dont_write_bytecode = True  # A file changes within a second here, which Python would not notice.
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    rows, wanted = {row["seed"]: row for row in map(json.loads, lines)}, [x for each in options.seeds for x in each]
    for seed in (seed for seed in wanted if seed not in rows):
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            row = trial(seed, Path(folder).resolve(), patched_in_workers if options.workers else patched_here)
        rows[seed] = row | {"seconds": round(time.monotonic() - start, 1)}
        print(*(value for key, value in rows[seed].items() if key not in ("report", "diff", "gaps")), flush=True)
        if options.log:
            with options.log.open("a") as log:
                print(json.dumps(rows[seed]), file=log)
    done = [rows[seed] for seed in wanted]
    print(dict(Counter(row["outcome"] for row in done)))
    for column in ("fault", "model", "port", "raises"):
        fixed = Counter(row[column] for row in done if row["outcome"] == "match")
        print(", ".join(f"{key}: {fixed[key]} of {n}" for key, n in Counter(row[column] for row in done).items()))
    return int(any(row["outcome"] in ("false match", "worse") for row in done))


if __name__ == "__main__":
    raise SystemExit(main())
