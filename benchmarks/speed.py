"""onnxdiff against PaDiff and the floor, on paddle.vision's ResNet-50 and torchvision's with synced weights.

python benchmarks/speed.py [ROUNDS]
"""

import os
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
from measuring import ONNXDIFF, Cost, measure

WORK = {"batch 1": (1, []), "batch 8": (8, []), "batch 8, backward": (8, ["--backward"])}


def one_round(batch: int, flags: list[str], seed: int) -> dict[str, Cost]:
    """The four in turn, so that a slow minute of the machine falls on all alike."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(Path(__file__).with_name("resnet50"), Path(scratch, "models")))
        environment = {**os.environ, "XDG_CACHE_HOME": scratch}
        random = np.random.default_rng(seed)
        for name in ("x.npy", "new.npy"):
            np.save(folder / name, random.random((batch, 3, 224, 224), dtype="float32"))
        compare = [ONNXDIFF, "compare", "model_paddle", "model_torch", "--sync-weights", "--input"]
        commands = {
            "floor": [sys.executable, "floor.py", "x.npy"],
            "PaDiff": [sys.executable, "with_padiff.py", "x.npy"],
            "cold": [*compare, "x.npy"],
            "warm": [*compare, "new.npy"],
        }
        costs = {name: measure([*command, *flags], folder, environment) for name, command in commands.items()}
    for name in ("cold", "warm"):
        assert "all judged" in costs[name].output, costs[name].output
    return costs


def main(rounds: int) -> None:
    print("| Work | PaDiff | Floor | Cold | Warm | Peak memory |\n|---|---|---|---|---|---|")
    for work, (batch, flags) in WORK.items():
        costs = defaultdict(list)
        for seed in range(rounds):
            for name, cost in one_round(batch, flags, seed).items():
                costs[name].append(cost)
        time = {name: median(cost.seconds for cost in each) for name, each in costs.items()}
        size = {name: median(cost.gibibytes for cost in each) for name, each in costs.items()}
        peak = max(size["cold"], size["warm"])
        cells = [f"{time[name]:.1f} s, {size[name]:.1f} GiB" for name in ("PaDiff", "floor")]
        cells += [f"{time[name]:.1f} s, {time[name] / time['PaDiff']:.2f} x" for name in ("cold", "warm")]
        print(f"| {work} | {' | '.join(cells)} | {peak:.1f} GiB, {peak / size['PaDiff']:.2f} x |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
