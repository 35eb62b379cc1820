import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM


def build(**changes):
    settings = json.loads(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")).read_text())
    # Paddle's CPU build has neither the fused norm nor bfloat16.
    return LlamaForCausalLM(LlamaConfig(**settings | {"fuse_rms_norm": False, "torch_dtype": "float32"} | changes))


def mended():
    """Without a pad token, the embedding gets no `padding_idx`."""
    return build(pad_token_id=None)


def call_model(model, input_ids, attention_mask):
    tokens, _ = model.generate(
        input_ids, attention_mask=attention_mask, max_new_tokens=3, decode_strategy="greedy_search", pad_token_id=2
    )
    return tokens
