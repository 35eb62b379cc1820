"""Paddle on a CPU that claims to be a GPU, and that breaks as one does: after an index out of range, for good."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import paddle

from onnxdiff_paddle.adapter import PaddleConverter

DEVICE = "cuda:0"
_ASSERTING = ("one_hot", "embedding", "bce_loss")


class SimulatedGpu:
    def __init__(self, patch):
        """`patch` is `setattr`, or one that can be undone."""
        self.broken = self.on_cpu = False
        traits, to_tensor = PaddleConverter.traits, PaddleConverter.to_tensor
        running = PaddleConverter.running

        @contextmanager
        def claiming(converter, model, *, train, device):
            with running(converter, model, train=train, device=None):
                yield DEVICE

        def copied(converter, array, device, like=None):
            if self.broken and device != "cpu":
                raise OSError("(External) CUDA error(719), unspecified launch failure.")
            return to_tensor(array, "cpu", like)

        @contextmanager
        def on_the_cpu(converter, device):
            self.on_cpu = True
            yield
            self.on_cpu = False

        def asserting(kernel, *given):
            try:
                return kernel(*given)
            except ValueError as error:
                self.broken |= "InvalidArgument" in str(error) and not self.on_cpu
                raise

        patch(PaddleConverter, "running", claiming)
        patch(PaddleConverter, "traits", lambda converter, tensor: replace(traits(tensor), device=DEVICE))
        patch(PaddleConverter, "to_tensor", copied)
        patch(PaddleConverter, "default_device", on_the_cpu)
        for name in _ASSERTING:
            patch(paddle._C_ops, name, partial(asserting, getattr(paddle._C_ops, name)))
