"""Compare two live, tiny Llamas on a short and on a long task, each with an empty export cache. Print the seconds.

LLAMA=tiny python growing.py length|tokens SHORT LONG
"""

import os
import sys
import tempfile
import time
from functools import partial

import model_torch
import numpy as np
from shapes import CONFIG

import onnxdiff

PROMPT = 8
SPECIAL = {"pad_token_id": 0, "eos_token_id": CONFIG["vocab_size"]}  # No token ends the text early.


def generate_paddle(tokens, model, **inputs):
    return model.generate(**inputs, max_new_tokens=tokens, decode_strategy="greedy_search", **SPECIAL)[0]


def generate_torch(tokens, model, **inputs):
    return model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **SPECIAL)[:, -tokens:]


def seconds(a, b, task, size):
    ids = np.random.default_rng(size).integers(3, CONFIG["vocab_size"], (1, size if task == "length" else PROMPT))
    inputs, options = {"input_ids": ids}, {}
    if task == "tokens":
        inputs["attention_mask"] = np.ones_like(ids)
        options["call_model"] = partial(generate_paddle, size), partial(generate_torch, size)
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        start = time.monotonic()
        report = onnxdiff.compare(a, b, inputs, sync_weights=True, **options)
    assert report.verdict == "match" and "all judged" in str(report), report
    return time.monotonic() - start


if __name__ == "__main__":
    task, *sizes = sys.argv[1:]
    b = model_torch.build()  # first, since PaddleFormers hides torch from transformers
    a = __import__("model_paddle").build()
    seconds(a, b, task, 1)  # This one pays for the imports.
    print(*(seconds(a, b, task, int(size)) for size in sizes))
