import torch
import torchvision


def build():
    torch.manual_seed(0)
    return torchvision.models.resnet50()
