"""Small models in either framework. This is a model file too, and imports only the framework that is asked for."""

import importlib

import numpy as np

VOCABULARY, WIDTH = 50, 64
IDS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 16))


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


def model(name, run, **layers):
    nn = importlib.import_module(name).nn

    class Model(nn.Layer if name == "paddle" else nn.Module):
        def forward(self, *inputs):
            return run(self, *inputs)

    made = Model()
    for key, layer in layers.items():
        setattr(made, key, layer)
    return made


def convolutional(name, slope=0.1):
    nn = importlib.import_module(name).nn
    conv, norm = (nn.Conv2D, nn.BatchNorm2D) if name == "paddle" else (nn.Conv2d, nn.BatchNorm2d)
    return nn.Sequential(conv(8, 32, 3), norm(32), nn.LeakyReLU(slope), nn.Flatten(2), nn.Linear(36, 10))


def language(name, vocabulary=VOCABULARY):
    nn = importlib.import_module(name).nn

    def run(s, ids):
        x = s.table(ids)
        heads = s.norm(x).reshape([*ids.shape, 2, WIDTH // 2])
        heads = heads if name == "paddle" else heads.transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        mixed = mixed if name == "paddle" else mixed.transpose(1, 2)
        return s.head(x + mixed.reshape(x.shape))

    return model(name, run, table=nn.Embedding(vocabulary, WIDTH), norm=nn.LayerNorm(WIDTH), head=nn.Linear(WIDTH, 10))


def custom_lookups(name):
    """onnxdiff does not try custom code on the CPU, so a bad index reaches the device."""
    framework = importlib.import_module(name)

    class Lookup(framework.autograd.PyLayer if name == "paddle" else framework.autograd.Function):
        forward = staticmethod(lambda context, ids, table: framework.nn.functional.embedding(ids, table))
        backward = staticmethod(lambda context, gradient: (None, None))

    def run(s, ids, table):
        return Lookup.apply(ids, table), Lookup.apply(ids, table)

    return model(name, run)


def built_on(name, device):
    """Fails unless a tensor that asks for no GPU in particular lands on this one."""
    framework = importlib.import_module(name)
    place = framework.ones([1]).place.gpu_device_id() if name == "paddle" else framework.ones(1).cuda().device.index
    assert place == device
    return language(name)
