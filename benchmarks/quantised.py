"""Quantise pretrained models, and quantise them again with two lists of nodes in float. It downloads the models.

python benchmarks/quantised.py [NAME ...]

One list is the one that onnxdiff proposes. The other has as many nodes, those whose own result is furthest off when
they alone are quantised. Both go to ONNX Runtime's quantiser, and are measured on other inputs than they came from.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from transformers import AutoModel, AutoTokenizer

from onnxdiff.core.arrays import relative_gap
from onnxdiff.core.inputs import Inputs
from onnxdiff.sides.onnx_side import OnnxSide
from onnxdiff.verify.deployed.rounding import measure_rounding
from onnxdiff.verify.deployed.simulation import Simulation

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "distilbert/distilbert-base-uncased")
CHOSEN_ON = ("The quick brown fox jumps over the lazy dog.", "A small model gave the wrong results on a phone.")
MEASURED_ON = (
    "Rain is expected in the north of the country tomorrow.",
    "She put the kettle on and opened the morning paper.",
    "Prices rose by three percent in the last quarter.",
    "How do I get from the station to the museum?",
)


class Hidden(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name, attn_implementation="eager")

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids).last_hidden_state


def by_own_error(side: OnnxSide) -> list[str]:
    """The quantised nodes, the one with the largest relative error in its own result first."""
    simulation, roundings = Simulation(side), {}
    for name in simulation.roundings:
        for node in simulation.owners(name):
            roundings.setdefault((node.name, node.output[0]), []).append(name)
    results = [result for _, result in roundings]
    simulation = Simulation(side, results)
    exact = simulation.run((), results)
    errors = {
        node: relative_gap(exact[result], simulation.run(names, [result])[result])
        for (node, result), names in roundings.items()
    }
    return sorted(errors, key=errors.get, reverse=True)


def measure(name: str, folder: Path) -> str:
    tokens, model = AutoTokenizer.from_pretrained(name), Hidden(name).eval()
    ids = tokens(" ".join(CHOSEN_ON), return_tensors="np").input_ids
    others = [tokens(text, return_tensors="np").input_ids for text in MEASURED_ON]
    exported, quantised = folder / "float.onnx", folder / "int8.onnx"
    axes = {"input_names": ["ids"], "dynamic_axes": {"ids": {1: "tokens"}}}
    torch.onnx.export(model, (torch.tensor(ids),), exported, dynamo=False, **axes)

    def outputs(path: Path) -> np.ndarray:
        session = onnxruntime.InferenceSession(path)
        return np.concatenate([session.run(None, {"ids": each})[0] for each in others], 1)

    expected = outputs(exported)

    def error(kept: list[str]) -> float:
        # Unsigned weights cannot saturate, so the figures are the same on every CPU.
        quantize_dynamic(exported, quantised, weight_type=QuantType.QUInt8, nodes_to_exclude=kept)
        return relative_gap(expected, outputs(quantised))

    before = error([])
    side = OnnxSide(quantised, Inputs((ids,)), folder=folder)
    rounded = side.use_float_form(None)
    side.capture()
    weights = OnnxSide(exported, Inputs((ids,)), folder=folder).weights
    side.load_weights({key: weights[key] for key in rounded})
    proposed = list(measure_rounding(side).kept)
    own = by_own_error(side)[: len(proposed)]
    return f"| `{name}` | {before:.1%} | {len(proposed)} | {error(proposed):.1%} | {error(own):.1%} |"


if __name__ == "__main__":
    print("| Model | All quantised | Nodes | The proposed ones in float | Those with the largest own error in float |")
    for each in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(each, Path(scratch)), flush=True)
