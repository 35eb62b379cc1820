import torch
from transformers import AutoModel


def build():
    return AutoModel.from_pretrained("google-bert/bert-base-uncased", dtype=torch.float32)
