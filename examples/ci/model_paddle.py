import weights
from paddle import nn


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(8, 16)
        self.act = nn.GELU(approximate=True)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.act(self.hidden(x)))


def build():
    model = Classifier()
    arrays = [weights.HIDDEN.T, weights.HIDDEN_BIAS, weights.HEAD.T, weights.HEAD_BIAS]
    model.set_state_dict(dict(zip(model.state_dict(), arrays, strict=True)))
    return model
