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


# The masks are made here, so that no trial pads the prompt.
def generate_paddle(tokens, model, input_ids):
    options = {"attention_mask": input_ids * 0 + 1, "max_new_tokens": tokens, **SPECIAL}
    return model.generate(input_ids, decode_strategy="greedy_search", **options)[0]


def generate_torch(tokens, model, input_ids):
    options = {"attention_mask": input_ids * 0 + 1, "max_new_tokens": tokens, **SPECIAL}
    return model.generate(input_ids, do_sample=False, **options)[:, -tokens:]


def seconds(a, b, task, size):
    ids = np.random.default_rng(size).integers(3, CONFIG["vocab_size"], (1, size if task == "length" else PROMPT))
    calls = (partial(generate_paddle, size), partial(generate_torch, size)) if task == "tokens" else (None, None)
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        start = time.monotonic()
        report = onnxdiff.compare(a, b, {"input_ids": ids}, sync_weights=True, call_model=calls)
    assert report.verdict == "match" and "all judged" in str(report), report
    return time.monotonic() - start


if __name__ == "__main__":
    task, *sizes = sys.argv[1:]
    b = model_torch.build()  # first, since PaddleFormers hides torch from transformers
    a = __import__("model_paddle").build()
    seconds(a, b, task, 3)  # This one pays for the imports.
    print(*(seconds(a, b, task, int(size)) for size in sizes))
