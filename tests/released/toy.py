"""A framework of one operation, with a converter that has only the abstract methods."""

import threading
from contextlib import contextmanager, nullcontext

import numpy as np

from onnxdiff.converter import Converter, Operation, Traits

current = threading.local()


class Tensor:
    def __init__(self, array):
        self.array = np.array(array)


def leaky(x, slope):
    def run(operands, overrides):
        array = operands[0].array
        return Tensor(np.maximum(array, array * overrides.get("slope", slope)))

    listener = getattr(current, "listener", None)
    if listener is None or listener.busy:
        return run([x], {})
    return listener.call(Operation("toy.leaky", ("x",), {"slope": slope}, run, None), [x], lambda: run([x], {}))


class Model:
    def __init__(self, slope):
        self.slope = slope

    def __call__(self, x):
        return leaky(x, self.slope)


class ToyConverter(Converter):
    name = "toy"

    def is_model(self, candidate):
        return isinstance(candidate, Model)

    def is_tensor(self, candidate):
        return isinstance(candidate, Tensor)

    def to_array(self, tensor):
        return tensor.array

    def to_tensor(self, array, device, like=None):
        return Tensor(array)

    def traits(self, tensor):
        array = tensor.array
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Traits(array.shape, array.dtype.name, "cpu", strides, id(array), 0, False)

    def modules(self, model):
        return {"": model}

    def parameters(self, model):
        return {}

    def running(self, model, *, train, device):
        return nullcontext("cpu")

    @contextmanager
    def listening(self, listener):
        current.listener = listener
        try:
            yield
        finally:
            current.listener = None

    def environment(self):
        return {"version": "1"}


converter = ToyConverter()
