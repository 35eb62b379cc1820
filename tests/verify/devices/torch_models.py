"""Small torch models and live sides. Nothing here needs Paddle, so that the GPU tests do not."""

from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from onnxdiff.core.audit import Audit
from onnxdiff.core.inputs import Inputs
from onnxdiff.diagnose.diagnosis import diagnose
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.subject import subject
from onnxdiff.verify.repeats import verify_repeats
from onnxdiff.verify.selection import Selection


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


class Block(nn.Module):
    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *args):
        return self.run(self, *args)


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build()


@contextmanager
def opened(model, *arrays, device=None, **options):
    """A live side and its capture. The audit is left out, since what is tested here does not rest on it."""
    with open_sides({"a": subject(model, device)}, Inputs(arrays), **options) as (side,):
        capture = side.capture()
        yield side, Evaluator(capture, [Audit("clean")] * len(capture.calls), side.replay)


def repeat_notes(side, evaluator, name, times):
    """All that the report says of `--repeat`."""
    result = verify_repeats(side, evaluator, name, times, Selection())
    result = result.diagnosed(diagnose(result))
    return (*result.findings, *result.all_notes)
