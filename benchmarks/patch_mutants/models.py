"""Small models as source files, for either framework. `<<a|b>>` is Paddle's spelling and torch's."""

import re
from dataclasses import dataclass

import numpy as np

HEAD = """\
import math

import <<paddle|torch>>
import <<paddle|torch>>.nn.functional as F
from <<paddle|torch>> import nn
"""

RESIDUAL = {
    "blocks": """
BN_EPS = 1e-3


def conv_bn(cin, cout, size, stride=1, eps=BN_EPS):
    return nn.Sequential(
        nn.<<Conv2D|Conv2d>>(cin, cout, size, stride=stride, padding=size // 2, <<bias_attr|bias>>=False),
        nn.<<BatchNorm2D|BatchNorm2d>>(cout, <<epsilon|eps>>=eps),
    )


class Block(nn.<<Layer|Module>>):
    def __init__(self, width, slope=0.01, scale=1.0):
        super().__init__()
        self.body = conv_bn(width, width, 3)
        self.act = nn.LeakyReLU(slope)
        self.scale = scale

    def forward(self, x):
        y = self.body(x) * self.scale
        return self.act(x + y)
""",
    "model": """
from NAME_blocks import Block, conv_bn


class Net(nn.<<Layer|Module>>):
    def __init__(self):
        super().__init__()
        self.stem = conv_bn(3, 4, 3, stride=2)
        self.pool = nn.<<AvgPool2D|AvgPool2d>>(3, 1, 1, <<exclusive=False|count_include_pad=True>>)
        self.block = Block(4, slope=0.2, scale=0.5)
        self.fc = nn.Linear(4, 5)

    def forward(self, x):
        x = F.relu(self.stem(x))
        x = self.block(self.pool(x))
        return self.fc(x.mean([2, 3]))
""",
}

ENCODER = {
    "model": """
from dataclasses import dataclass


@dataclass
class Config:
    width: int = 8
    norm_eps: float = 1e-3
    logit_cap: float = 3.0


class Net(nn.<<Layer|Module>>):
    def __init__(self, config=Config()):
        super().__init__()
        self.config = config
        self.q, self.k, self.v = (nn.Linear(config.width, config.width) for _ in range(3))
        self.norm = nn.LayerNorm(config.width, <<epsilon|eps>>=config.norm_eps)
        self.mlp = nn.Sequential(nn.Linear(config.width, 12), nn.GELU(approximate=<<True|"tanh">>), nn.Linear(12, 8))
        self.scale = config.width**-0.5

    def forward(self, x):
        h = self.norm(x)
        scores = self.q(h) @ self.k(h).<<transpose([0, 2, 1])|permute(0, 2, 1)>>
        weights = F.softmax(scores * self.scale, <<axis|dim>>=-1)
        x = x + weights @ self.v(h)
        x = x + self.mlp(x)
        return <<paddle|torch>>.tanh(x / self.config.logit_cap)
"""
}

DECODER = {
    "model": """

def rms_norm(x, eps=1e-2):
    return x * <<paddle|torch>>.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


class Net(nn.<<Layer|Module>>):
    def __init__(self):
        super().__init__()
        self.qk = nn.Linear(8, 8, <<bias_attr|bias>>=False)
        self.gate, self.up = nn.Linear(8, 6), nn.Linear(8, 6)

    def forward(self, x):
        n = x.shape[1]
        steps = <<paddle|torch>>.arange(n)
        mask = <<paddle|torch>>.zeros([n, n])
        mask.masked_fill_(steps[None] > steps[:, None], -1e4)
        h = rms_norm(x)
        q = self.qk(h)
        scores = q @ q.<<transpose([0, 2, 1])|transpose(1, 2)>> / math.sqrt(8)
        h = F.softmax(scores + mask, -1) @ h
        out = F.silu(self.gate(h)) * self.up(h)
        return out[:, -1]
"""
}

SEGMENTER = {
    "model": """
MEAN = [0.485, 0.456, 0.406]


class Net(nn.<<Layer|Module>>):
    def __init__(self):
        super().__init__()
        self.mean = <<paddle.to_tensor|torch.tensor>>(MEAN).reshape([1, 3, 1, 1])
        self.first = nn.<<Conv2D|Conv2d>>(3, 4, 3, padding=2, dilation=2)
        self.norm = nn.GroupNorm(2, 4)
        self.down = nn.<<MaxPool2D|MaxPool2d>>(2, 2)
        self.head = nn.<<Conv2D|Conv2d>>(8, 2, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        x = (x - self.mean) / 0.25
        skip = F.elu(self.norm(self.first(x)), alpha=0.5)
        low = self.down(skip)
        up = F.interpolate(low, scale_factor=2, mode="bilinear", align_corners=True)
        both = <<paddle.concat|torch.cat>>([up, skip], 1)
        return F.sigmoid(self.head(both))
"""
}

RETRIEVER = {
    "settings": """
SETTINGS = {"temperature": 0.07, "limit": 1.5}
""",
    "model": """
from NAME_settings import SETTINGS


class Net(nn.<<Layer|Module>>):
    def __init__(self, act=nn.Tanh):
        super().__init__()
        self.conv = nn.<<Conv1D|Conv1d>>(6, 4, 3, 1, 1)
        self.act = act()
        self.gate = nn.Linear(4, 4)
        self.classes = nn.Linear(4, 5)

    def forward(self, x):
        x = x.clip(min=-SETTINGS["limit"], max=SETTINGS["limit"])
        h = self.act(self.conv(x))
        mean, spread = h.mean(-1), h.std(-1, unbiased=False)
        gate = F.sigmoid(self.gate(mean))
        mixed = gate * mean + (1 - gate) * spread
        mixed = F.normalize(mixed, p=2, <<axis|dim>>=1)
        return F.log_softmax(self.classes(mixed) / SETTINGS["temperature"], 1)
""",
}


@dataclass(frozen=True)
class Model:
    files: dict[str, str]
    shape: tuple[int, ...]

    def sources(self, framework: str, name: str) -> dict[str, str]:
        """By file name. Each begins with `name`, so that two models' modules do not meet."""

        def spelled(text: str) -> str:
            return re.sub(r"<<(.*?)\|(.*?)>>", r"\1" if framework == "paddle" else r"\2", text).replace("NAME", name)

        ends = {"model": "\n\ndef build():\n    return Net()\n"}
        return {f"{name}_{part}.py": spelled(HEAD + text + ends.get(part, "")) for part, text in self.files.items()}

    def input(self, seed: int, batch: int = 2) -> np.ndarray:
        return np.random.default_rng(seed).standard_normal((batch, *self.shape)).astype("float32")


MODELS = {
    "residual": Model(RESIDUAL, (3, 10, 10)),
    "encoder": Model(ENCODER, (5, 8)),
    "decoder": Model(DECODER, (5, 8)),
    "segmenter": Model(SEGMENTER, (3, 6, 6)),
    "retriever": Model(RETRIEVER, (6, 7)),
}
