"""`explain` on ResNet-50, for an output with TF32 emulated in some of its 53 convolutions.

python benchmarks/explaining.py
"""

import copy
import time

import torch
from zoo import torch_model

import onnxdiff

ROUNDED = ("layer1.1.conv2", "layer2.0.conv1", "layer3.3.conv2", "layer4.2.conv3")


def tf32(x: torch.Tensor) -> torch.Tensor:
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


if __name__ == "__main__":
    model = torch_model("resnet50", 224).eval()
    x, elsewhere = torch.rand(1, 3, 224, 224), copy.deepcopy(model)
    for layer in map(elsewhere.get_submodule, ROUNDED):
        layer.weight.data = tf32(layer.weight.data)
        layer.register_forward_pre_hook(lambda _, inputs: tf32(inputs[0]))
    with torch.no_grad():
        observed = elsewhere(x)
    start = time.monotonic()
    report = onnxdiff.explain(model, x, observed)
    print(f"{report}\n\nRounded: {', '.join(ROUNDED)}. The search took {time.monotonic() - start:.0f} s.")
