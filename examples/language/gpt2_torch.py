import torch
from transformers import AutoModelForCausalLM


def build():
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    model.config.use_cache = False
    return model
