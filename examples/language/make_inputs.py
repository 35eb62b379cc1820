"""Write gpt2.npz and bert.npz: two sentences of unequal length, so that the attention mask matters."""

import numpy as np
from transformers import AutoTokenizer

SENTENCES = ["The two models were meant to agree, and for eleven layers they did.", "Rounding is not a bug."]

for file, name in {"gpt2.npz": "distilbert/distilgpt2", "bert.npz": "google-bert/bert-base-uncased"}.items():
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    np.savez(file, **tokenizer(SENTENCES, padding=True, return_tensors="np"))
