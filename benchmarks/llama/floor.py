"""The least that any comparison does: import both libraries, build both models, and run each once."""

import model_torch
import numpy as np
import paddle
import torch

b = model_torch.build()  # first, since PaddleFormers hides torch from transformers
a = __import__("model_paddle").build()
tokens = np.load("in.npz")["input_ids"]
for framework, model, tensor in [(paddle, a, paddle.to_tensor), (torch, b, torch.tensor)]:
    model.eval()
    with framework.no_grad():
        model(tensor(tokens))
