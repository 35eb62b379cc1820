"""The table of `make bench`: onnxdiff with its trials, against PaDiff and against the floor.

python benchmarks/speed.py [--rounds N] [ROW ...]

In each round the tools run in turn, so that a slow minute of the machine falls on all alike.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import language
import numpy as np
from measuring import ONNXDIFF, measure

from onnxdiff.cli.watch import WAITING

HERE = Path(__file__).parent
COMPARE = [ONNXDIFF, "compare", "model_paddle", "model_torch", "--sync-weights", "--input"]
PADIFF = [sys.executable, "with_padiff.py", "x.npy"]
SECONDS_TO_EDIT = 5

Figures = dict[str, tuple[float, float | None, str]]
"""By name: onnxdiff's figure, the other tool's, and their unit."""


@contextmanager
def resnet_folder(batch: int, seed: int) -> Iterator[tuple[Path, Mapping[str, str]]]:
    """paddle.vision's ResNet-50 and torchvision's, with two inputs and an empty export cache."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, random = Path(shutil.copytree(HERE / "resnet50", Path(scratch, "models"))), np.random.default_rng(seed)
        for name in ("x.npy", "new.npy"):
            np.save(folder / name, random.random((batch, 3, 224, 224), dtype="float32"))
        yield folder, {**os.environ, "XDG_CACHE_HOME": scratch}


def resnet(batch: int, flags: list[str], seed: int) -> Figures:
    with resnet_folder(batch, seed) as place:
        padiff = measure([*PADIFF, *flags], *place)
        cold, warm = (measure([*COMPARE, name, *flags], *place) for name in ("x.npy", "new.npy"))
    assert "all judged" in cold.output and "all judged" in warm.output, cold.output + warm.output
    return {
        "cold": (cold.seconds, padiff.seconds, "s"),
        "warm": (warm.seconds, padiff.seconds, "s"),
        "memory": (max(cold.gibibytes, warm.gibibytes), padiff.gibibytes, "GiB"),
    }


def after_an_edit(seed: int) -> Figures:
    """From saving the file to the end of the report. One edit plants a fault, and the next takes it out."""
    with resnet_folder(1, seed) as (folder, environment):
        padiff, file = measure(PADIFF, folder, environment), folder / "model_paddle.py"
        right = file.read_text()
        wrong = right.replace("    return model", "    model.layer3[0].bn2._epsilon = 1e-3\n    return model")
        command = [*COMPARE, "x.npy", "--watch"]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=folder, env=environment, **streams) as watch:

            def seconds(text: str | None, expected: str) -> float:
                if text:
                    time.sleep(SECONDS_TO_EDIT)
                    file.write_text(text)
                start, output = time.monotonic(), ""
                while (line := watch.stdout.readline()) and not line.startswith(WAITING):
                    output += line
                assert expected in output and "all judged" in output, output
                return time.monotonic() - start

            try:
                seconds(None, "no finding")
                fault, fix = seconds(wrong, "New: definition"), seconds(right, "Fixed: definition")
            finally:
                watch.send_signal(signal.SIGTERM)
    return {"that makes a fault": (fault, padiff.seconds, "s"), "that fixes it": (fix, padiff.seconds, "s")}


def llama(size: str, seed: int) -> Figures:
    costs = language.one_round(size, seed)
    own, floor = costs["onnxdiff"], costs["floor"]
    return {"time": (own.seconds, floor.seconds, "s"), "private memory": (own.private, floor.private, "GiB")}


def growth(task: str, short: int, long: int, seed: int) -> Figures:
    command = [sys.executable, "growing.py", task, str(short), str(long)]
    *_, before, after = measure(command, HERE / "llama", {**os.environ, "LLAMA": "tiny"}).output.split()
    return {"live and cold": (float(after), float(before), "s")}


def one_call(seed: int) -> Figures:
    seconds = float(measure([sys.executable, "one_call.py"], HERE, os.environ).output.split()[-1])
    return {"live and warm": (1000 * seconds, None, "ms")}


ROWS: dict[str, tuple[str, str, Callable[[int], Figures]]] = {
    "batch-1": ("ResNet-50, batch 1", "PaDiff", partial(resnet, 1, [])),
    "batch-8": ("ResNet-50, batch 8", "PaDiff", partial(resnet, 8, [])),
    "backward": ("ResNet-50, batch 4, `--backward`", "PaDiff", partial(resnet, 4, ["--backward"])),
    "llama-135m": ("Llama 135M", "the floor", partial(llama, "135M")),
    "llama-500m": ("Llama 500M", "the floor", partial(llama, "500M")),
    "length": ("Tiny Llama, 640 positions", "64 positions", partial(growth, "length", 64, 640)),
    "tokens": ("Tiny Llama, 20 generated tokens", "2 tokens", partial(growth, "tokens", 2, 20)),
    "edit": ("ResNet-50, batch 1, after an edit", "PaDiff", after_an_edit),
    "one-call": ("`check` of one call", "", one_call),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"Any of {', '.join(ROWS)}. Default: all.")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.rows) - ROWS.keys():
        parser.error(f"There is no row {unknown.pop()}. There are: {', '.join(ROWS)}.")
    print("| Work | Figure | onnxdiff | Against | Ratio |\n|---|---|---|---|---|")
    for row in given.rows or ROWS:
        work, against, one_round = ROWS[row]
        if "Llama" in work and not find_spec("paddleformers"):
            print(f"| {work} | Left out: PaddleFormers is not installed | | | |")
            continue
        rounds = [one_round(seed) for seed in range(given.rounds)]
        for name, (_, has_other, unit) in rounds[0].items():
            own, compared = median(each[name][0] for each in rounds), " | "
            if has_other:
                other = median(each[name][1] for each in rounds)
                compared = f"{against}, {other:.1f} {unit} | {own / other:.2f}"
            print(f"| {work} | {name} | {own:.1f} {unit} | {compared} |", flush=True)


if __name__ == "__main__":
    main()
