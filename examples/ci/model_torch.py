import torch
import weights
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(8, 16)
        self.act = nn.GELU(approximate="tanh")
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.act(self.hidden(x)))


def build():
    model = Classifier()
    arrays = [weights.HIDDEN, weights.HIDDEN_BIAS, weights.HEAD, weights.HEAD_BIAS]
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.from_numpy, arrays), strict=True)))
    return model
