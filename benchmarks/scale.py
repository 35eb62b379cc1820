"""How time and memory grow with the depth and the batch.

python benchmarks/scale.py
"""

import os
import tempfile
from pathlib import Path

import numpy as np
from measuring import ONNXDIFF, Cost, measure

MODEL = """\
from {framework} import nn


def build():
    blocks = [(nn.Linear({width}, {width}), nn.LayerNorm({width})) for _ in range({calls} // 2)]
    return nn.Sequential(*(layer for block in blocks for layer in block))
"""

RUNS = {
    "1,000 calls": (1_000, 64, 8),
    "10,000 calls": (10_000, 64, 8),
    "batch 1,000": (100, 256, 1_000),
    "batch 10,000": (100, 256, 10_000),
}


def cost(calls: int, width: int, batch: int) -> Cost:
    with tempfile.TemporaryDirectory() as scratch:
        for framework in ("paddle", "torch"):
            text = MODEL.format(framework=framework, calls=calls, width=width)
            Path(scratch, f"model_{framework}.py").write_text(text)
        np.save(Path(scratch, "x.npy"), np.random.default_rng(0).standard_normal((batch, width), "float32"))
        command = [ONNXDIFF, "compare", "model_paddle", "model_torch", "--input", "x.npy", "--sync-weights"]
        found = measure(command, Path(scratch), {**os.environ, "XDG_CACHE_HOME": scratch})
    assert "all judged" in found.output, found.output
    return found


if __name__ == "__main__":
    print("| Model | Time | Peak memory | Of that, the engine |\n|---|---|---|---|")
    for name, sizes in RUNS.items():
        found = cost(*sizes)
        print(f"| {name} | {found.seconds:.1f} s | {found.gibibytes:.1f} GiB | {found.of_root:.2f} GiB |", flush=True)
