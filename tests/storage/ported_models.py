"""One small model in both frameworks, with equal weights."""

import paddle
import torch


def torch_model(slope=0.1):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.LeakyReLU(slope), torch.nn.Linear(6, 6))


def paddle_model(slope=0.1):
    model = paddle.nn.Sequential(paddle.nn.Linear(6, 6), paddle.nn.LeakyReLU(slope), paddle.nn.Linear(6, 6))
    model.set_state_dict({name: tensor.numpy().T for name, tensor in torch_model().state_dict().items()})
    return model
