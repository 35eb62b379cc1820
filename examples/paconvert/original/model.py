import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = nn.functional.gelu(self.norm(self.conv(x)))
        x = nn.functional.avg_pool2d(x, 3, stride=2, padding=1)
        x = x.view(x.size(0), x.size(1), -1).max(dim=2)[0]
        return torch.softmax(self.head(x), dim=-1)
