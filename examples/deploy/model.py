import torch
from torch import nn


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, stride=2)
        self.box = nn.Conv2d(8, 4, 1)
        self.score = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        features = self.stem(x).relu()
        return torch.cat([self.box(features).sigmoid() * 640, self.score(features).sigmoid()], 1)


def build():
    torch.manual_seed(0)
    return Detector()


def call_model(model, picture):
    return model(picture.permute(2, 0, 1)[None] / 255)
