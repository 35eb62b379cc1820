"""paddle.vision's SqueezeNet 1.1, as it comes and mended to be torchvision's."""

import paddle
from paddle import nn


def build():
    return paddle.vision.models.squeezenet1_1()


def mended():
    model = build()
    model._conv = nn.Conv2D(3, 64, 3, stride=2, padding=0)
    model._drop = nn.Dropout(0.5, mode="upscale_in_train")
    model._pool = nn.MaxPool2D(3, stride=2, ceil_mode=True)
    return model
