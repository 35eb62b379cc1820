"""Tiny models of both frameworks, and how to run them natively."""

import numpy as np
import paddle
import torch
from paddle import nn as pn
from torch import nn as tn

RANDOM = np.random.default_rng(0)
IMAGE, ROWS = RANDOM.standard_normal((2, 4, 6, 6), "float32"), RANDOM.standard_normal((2, 8), "float32")


def block(base, run, **parts):
    class Block(base):
        def forward(self, x):
            return run(self, x)

    made = Block()
    for name, part in parts.items():
        setattr(made, name, part)
    return made


def p(run, **parts):
    return block(pn.Layer, run, **parts)


def t(run, **parts):
    return block(tn.Module, run, **parts)


def trained(model):
    """With statistics, gains and lengths that are not the defaults."""
    for key, value in model.state_dict().items():
        if value.is_floating_point() and value.squeeze().ndim <= 1 and not key.endswith(("_u", "._v", "weight_v")):
            value.uniform_(0.5, 1.5)
    return model


def run(model, x, train=False):
    model.train() if train else model.eval()
    result = model(torch.tensor(x) if isinstance(model, tn.Module) else paddle.to_tensor(x))
    return np.concatenate([each.detach().numpy().ravel() for each in (result if type(result) is tuple else [result])])


def loaded(model, path):
    if isinstance(model, tn.Module):
        model.load_state_dict(torch.load(path))
    else:
        assert model.set_state_dict(paddle.load(str(path))) == ([], [])
    return model


def said(report):
    return " ".join(f"{each.message} {each.fix}" for each in (*report.findings, *report.notes))


def normed(*arguments, **more):
    return tn.Sequential(tn.Conv2d(4, 4, *arguments, bias=False, **more), tn.BatchNorm2d(4))
