"""Hugging Face checkpoints as NumPy arrays, so that the Paddle ports need no torch."""

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file


def pretrained(name):
    return load_file(hf_hub_download(name, "model.safetensors"))
