"""The least that any comparison does: import both frameworks, build both models, and run each once."""

import sys

import model_paddle
import model_torch
import numpy as np
import paddle
import torch

x, backward = np.load(sys.argv[1]), "--backward" in sys.argv
for framework, model, tensor in [
    (paddle, model_paddle.build(), paddle.to_tensor),
    (torch, model_torch.build(), torch.tensor),
]:
    model.eval()
    with framework.set_grad_enabled(backward):
        output = model(tensor(x))
    if backward:
        output.mean().backward()
