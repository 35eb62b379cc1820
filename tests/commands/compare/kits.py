"""The same few layers in both frameworks, with weights that depend only on their names."""

import zlib

import numpy as np
import paddle
import torch


def weight(name, *shape, scale=None):
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
    return (values * (scale or np.prod(shape[1:]) ** -0.5)).astype("float32")


class PaddleBlock(paddle.nn.Layer):
    def __init__(self, run, parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            if isinstance(part, np.ndarray):
                part = self.create_parameter(part.shape, default_initializer=paddle.nn.initializer.Assign(part))
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


class TorchBlock(torch.nn.Module):
    def __init__(self, run, parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, torch.nn.Parameter(torch.tensor(part)) if isinstance(part, np.ndarray) else part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


class PaddleDoubling(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class TorchDoubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Kit:
    """Weights are given as torch stores them."""

    def __init__(self, framework):
        self.is_paddle = framework is paddle
        self.ops, self.nn, self.F = framework, framework.nn, framework.nn.functional
        self.tensor = paddle.to_tensor if self.is_paddle else torch.tensor

    def block(self, run, **parts):
        return (PaddleBlock if self.is_paddle else TorchBlock)(run, parts)

    def load(self, layer, **arrays):
        for name, array in arrays.items():
            if array is None:
                continue
            if self.is_paddle:
                getattr(layer, name).set_value(np.ascontiguousarray(array))
            else:
                getattr(layer, name).data = torch.tensor(array.copy())
        return layer

    def freeze(self, parameter):
        setattr(parameter, *(("stop_gradient", True) if self.is_paddle else ("requires_grad", False)))

    def doubling_gradient(self, x):
        return (PaddleDoubling if self.is_paddle else TorchDoubling).apply(x)

    def _bias(self, b):
        return {"bias_attr": None if b is not None else False} if self.is_paddle else {"bias": b is not None}

    def conv(self, w, b=None, **options):
        kind = paddle.nn.Conv2D if self.is_paddle else torch.nn.Conv2d
        return self.load(kind(w.shape[1], w.shape[0], w.shape[2:], **self._bias(b), **options), weight=w, bias=b)

    def linear(self, w, b=None):
        layer = self.nn.Linear(w.shape[1], w.shape[0], **self._bias(b))
        return self.load(layer, weight=w.T if self.is_paddle else w, bias=b)

    def batch_norm(self, w, b, mean, variance, eps=1e-5):
        if self.is_paddle:
            layer = paddle.nn.BatchNorm2D(len(w), epsilon=eps)
            return self.load(layer, weight=w, bias=b, _mean=mean, _variance=variance)
        layer = torch.nn.BatchNorm2d(len(w), eps)
        return self.load(layer, weight=w, bias=b, running_mean=mean, running_var=variance)

    def permute(self, x, *axes):
        return x.transpose(list(axes)) if self.is_paddle else x.permute(axes)

    def concat(self, tensors, axis):
        return paddle.concat(tensors, axis) if self.is_paddle else torch.cat(tensors, axis)

    def avg_pool(self, x, count_padding=True):
        if self.is_paddle:
            return self.F.avg_pool2d(x, 3, 1, 1, exclusive=not count_padding)
        return self.F.avg_pool2d(x, 3, 1, 1, count_include_pad=count_padding)

    def attend(self, q, k, v):
        """The fused call, on [batch, heads, time, width]."""
        if not self.is_paddle:
            return self.F.scaled_dot_product_attention(q, k, v)
        q, k, v = (self.permute(t, 0, 2, 1, 3) for t in (q, k, v))
        return self.permute(self.F.scaled_dot_product_attention(q, k, v), 0, 2, 1, 3)


PADDLE, TORCH = Kit(paddle), Kit(torch)
