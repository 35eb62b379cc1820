"""onnxdiff against the floor, on PaddleFormers' Llama and transformers' with synced weights and a cold cache.

python benchmarks/language.py [ROUNDS [SIZE ...]]

The size 1.5B has no floor. It is compared once, within 8 GiB, with a fault planted. PaddleFormers must be importable.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from measuring import ONNXDIFF, Cost, measure

LARGEST = "1.5B"


def one_round(size: str, seed: int) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(Path(__file__).with_name("llama"), Path(scratch, "models")))
        environment = {**os.environ, "XDG_CACHE_HOME": scratch, "LLAMA": size}
        np.savez(folder / "in.npz", input_ids=np.random.default_rng(seed).integers(3, 40_000, (1, 16)))
        flags = ["model_torch", "--sync-weights", "--input", "in.npz"]
        if size == LARGEST:
            cost = measure(
                [ONNXDIFF, "compare", "model_paddle:faulty", *flags, "--max-memory", "8"], folder, environment, 1
            )
            assert "1 finding" in cost.output and "post_attention_layernorm" in cost.output, cost.output
            return {"onnxdiff": cost}
        floor = measure([sys.executable, "floor.py"], folder, environment)
        cost = measure([ONNXDIFF, "compare", "model_paddle", *flags], folder, environment)
    assert "all judged" in cost.output, cost.output
    return {"floor": floor, "onnxdiff": cost}


def main(rounds: int, sizes: list[str]) -> None:
    print("| Llama | Floor | Time | Private memory | In TMPDIR |\n|---|---|---|---|---|")
    for size in sizes:
        costs = [one_round(size, seed) for seed in range(1 if size == LARGEST else rounds)]
        time, memory, files = (
            {name: median(getattr(each[name], field) for each in costs) for name in costs[0]}
            for field in ("seconds", "private", "temporary")
        )
        cells = ["", f"{time['onnxdiff']:.1f} s", f"{memory['onnxdiff']:.2f} GiB"]
        if "floor" in time:
            cells[0] = f"{time['floor']:.1f} s, {memory['floor']:.2f} GiB"
            cells[1] += f", {time['onnxdiff'] / time['floor']:.2f} x"
            cells[2] += f", {memory['onnxdiff'] / memory['floor']:.2f} x"
        print(f"| {size} | {' | '.join(cells)} | {files['onnxdiff']:.2f} GB |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3, sys.argv[2:] or ["135M", "500M", LARGEST])
