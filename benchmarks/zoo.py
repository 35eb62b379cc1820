"""Compare and check every architecture that paddle.vision and torchvision both offer, one size of each.

python benchmarks/zoo.py [NAME ...]
"""

import sys
import time

import numpy as np
import paddle
import torch
import torchvision

import onnxdiff

ARCHITECTURES = (
    "alexnet",
    "densenet121",
    "googlenet",
    "inception_v3",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "resnet18",
    "resnext50_32x4d",
    "shufflenet_v2_x0_5",
    "squeezenet1_1",
    "vgg11",
    "wide_resnet50_2",
)


def torch_model(name: str, size: int, batch: int = 2) -> torch.nn.Module:
    """With running statistics from one batch: at their initial values, deep activations die away."""
    torch.manual_seed(0)
    options = {"aux_logits": False, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
    model = torchvision.models.get_model(name, **options)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(torch.rand(batch, 3, size, size))
    return model


def main(names: list[str]) -> None:
    for name in names or ARCHITECTURES:
        size = 299 if name == "inception_v3" else 224
        x = np.random.default_rng(0).random((1, 3, size, size), dtype="float32")
        a, b = getattr(paddle.vision.models, name)(), torch_model(name, size)
        start = time.monotonic()
        report = onnxdiff.compare(a, b, x, sync_weights=True)
        print(f"== {name}, {time.monotonic() - start:.0f} s\n{report}\n", flush=True)
        for model in (a, b):
            print(f"== {name}, check\n{onnxdiff.check(model, x)}\n", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
