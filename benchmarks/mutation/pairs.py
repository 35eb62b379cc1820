"""Pairs of a Paddle and a torch model that match, with equal weights and small inputs."""

import copy
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import networks
import numpy as np
import paddle
import torch
from blocks import SHAPE
from kits import PADDLE, TORCH

import onnxdiff
from mutation import ROOT
from mutation.layers import USUAL_LENGTH
from mutation.sequences import Network

ZOO = ("resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5")
PORTS = ("llama", "t5", "repvgg")
SCHEDULE = (*["blocks"] * 35, *["ci", "pinn"] * 4, "squeezenet", *ZOO, *PORTS)
NETWORKS = 32
"""Of blocks. Each takes several mutants, since exporting a new one costs more than judging it."""
Draw = Callable[[np.random.Generator], dict[str | int, np.ndarray]]
"""Gives an input: positional arguments by their number, and keyword arguments by name."""


@dataclass(frozen=True)
class Pair:
    paddle: Any
    torch: Any
    draw: Draw

    @cached_property
    def double(self) -> Any:
        return copy.deepcopy(self.torch).double().eval()


def results(model: Any, inputs: Mapping[str | int, Any]) -> list[Any]:
    """The tensors at the top level of the model's output, so without a language model's cache."""
    positional = [value for key, value in inputs.items() if isinstance(key, int)]
    output = model(*positional, **{key: value for key, value in inputs.items() if isinstance(key, str)})
    if isinstance(output, Mapping):
        return [output["logits"]]
    if not isinstance(output, tuple):
        return [output]
    return list(output) if all(isinstance(x, torch.Tensor | paddle.Tensor) for x in output) else [output[0]]


def pair_name(seed: int, ports: Path | None) -> str:
    name = SCHEDULE[seed % len(SCHEDULE)]
    return "blocks" if name in PORTS and ports is None else name


def pair_for(seed: int, ports: Path | None = None) -> Pair:
    if (name := pair_name(seed, ports)) != "blocks":
        return _ports(ports)[name] if name in PORTS else _named(name)
    return _blocks(seed % NETWORKS)


@cache
def _blocks(seed: int) -> Pair:
    drawn = replace(networks.draw(seed), paddle_first=True, sync=False, faulty=None, fault=None)
    return _checked(Pair(drawn.model(0), drawn.model(1), _normal(*SHAPE)))


@cache
def sequence_pair(source: str, number: int) -> Pair:
    """Trained, and with no mask, window or state, so that any input of the source shows what a change does."""
    layers = (("rms_norm", "adapter", "excitation"), ("time_first", "layer_scale", "rms_norm"))[number]
    network = Network(source, layers, source)
    models = (network.model(kit, trained=True) for kit in (PADDLE, TORCH))
    return _checked(Pair(*models, lambda random: dict(enumerate(network.inputs(random, 2, USUAL_LENGTH)))))


@cache
def _named(name: str) -> Pair:
    if name in ("ci", "pinn"):
        models = (_built(ROOT / "examples" / name / f"model_{side}.py") for side in ("paddle", "torch"))
        return _synced(Pair(*models, _normal(4, 8) if name == "ci" else _normal(16, 2)))
    from zoo import torch_model  # It imports torchvision.

    if name == "squeezenet":
        port, name = _built(ROOT / "examples/squeezenet/model_paddle.py", "mended"), "squeezenet1_1"
    else:
        port = getattr(paddle.vision.models, name)()
    size = 35 if name == "squeezenet1_1" else 32  # At 35, ceil_mode changes no shape.
    return _synced(Pair(port, torch_model(name, size, 32), lambda random: {0: random.random((1, 3, size, size), "f")}))


@cache
def _ports(folder: Path) -> dict[str, Pair]:
    # PaddleFormers hides torch from transformers, so torch's models are built first.
    originals = {name: _built(folder / name / "model_torch.py") for name in PORTS}
    return {
        name: _synced(Pair(_built(folder / name / "model_paddle.py"), original, _like(folder / name / "in.npz")))
        for name, original in originals.items()
    }


def _built(file: Path, function: str = "build") -> Any:
    sys.path.append(str(file.parent))
    return runpy.run_path(str(file))[function]()


def _normal(*shape: int) -> Draw:
    return lambda random: {0: random.standard_normal(shape, "f")}


def _like(file: Path) -> Draw:
    """Other tokens of the file's shapes, with its masks. A port without a file takes images."""
    if not file.exists():
        return _normal(1, 3, 32, 32)
    arrays = dict(np.load(file))
    return lambda random: {
        name: random.integers(3, 200, x.shape) if name.endswith("input_ids") else x for name, x in arrays.items()
    }


def _synced(pair: Pair) -> Pair:
    inputs = pair.draw(np.random.default_rng(0))
    models = (
        kit.block(lambda s, *arrays: results(s.model, dict(zip(inputs, arrays, strict=True))), model=model)
        for kit, model in ((PADDLE, pair.paddle), (TORCH, pair.torch))
    )
    onnxdiff.compare(*models, list(inputs.values()), sync_weights=True)
    return _checked(pair)


def _checked(pair: Pair) -> Pair:
    """That the pair matches is shown natively, on an input that onnxdiff has not seen."""
    inputs, outputs = pair.draw(np.random.default_rng(1)), []
    for kit, model in ((PADDLE, pair.paddle), (TORCH, pair.torch)):
        model.eval()
        outputs.append([y.detach().numpy() for y in results(model, {k: kit.tensor(x) for k, x in inputs.items()})])
    for ours, theirs in zip(*outputs, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max())
    return pair
