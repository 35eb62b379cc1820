"""Compare the architectures that PaddleFormers or PaddleNLP shares with transformers, at two layers.

python benchmarks/architectures.py paddleformers|paddlenlp [NAME ...]

The library must be importable beside transformers. If that takes stand-ins for its other imports, put them in a module
`stubs`, which is imported before it.
"""

import importlib
import inspect
import sys
import time
from contextlib import suppress

import numpy as np
import transformers

import onnxdiff

SIZES = {
    100: "vocab_size",
    64: "hidden_size d_model n_embd dim embedding_size emb_dim word_embed_proj_dim pooler_hidden_size",
    96: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff dff hidden_dim d_inner",
    2: """num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers
        num_encoder_layers num_key_value_heads num_experts_per_tok moe_k""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads
        num_local_experts num_experts n_routed_experts moe_num_experts""",
    16: "head_dim d_kv d_head image_size",
    8: "rotary_dim patch_size",
    48: "moe_intermediate_size shared_expert_intermediate_size",
    32: "max_position_embeddings n_positions",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 20, "v_head_dim": 16, "qk_nope_head_dim": 16}
LATENT |= {"qk_rope_head_dim": 8, "head_dim": 8, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 16}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
RELATIVE = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
NO_CACHE = {"use_cache": False}

# A class of both libraries, and further settings for both.
ARCHITECTURES = {
    "paddleformers": {
        "DeepseekV3ForCausalLM": LATENT | {"rope_parameters": YARN},
        "Ernie4_5ForCausalLM": {},
        "Ernie4_5_MoeForCausalLM": {},
        "Gemma3ForCausalLM": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
        "Glm4MoeForCausalLM": {},
        "GptOssForCausalLM": {"sliding_window": 4},
        "LlamaForCausalLM": {},
        "Phi3ForCausalLM": {},
        "Qwen2ForCausalLM": {},
        "Qwen2MoeForCausalLM": {},
        "Qwen3ForCausalLM": {},
        "Qwen3MoeForCausalLM": {},
        "Qwen3NextForCausalLM": {"layer_types": ["linear_attention", "full_attention"]},
    },
    "paddlenlp": {
        "AlbertModel": {"embedding_size": 24},
        "BartModel": {},
        "BertModel": NO_CACHE,
        "BlenderbotModel": {},
        "BlenderbotSmallModel": {},
        "BlipVisionModel": {},
        "BloomForCausalLM": {},
        "CLIPTextModel": {},
        "CLIPVisionModel": {},
        "CodeGenForCausalLM": {},
        "ConvBertModel": {},
        "CTRLModel": {},
        "DebertaModel": RELATIVE,
        "DebertaV2Model": RELATIVE,
        "DeepseekV2ForCausalLM": LATENT,
        "DistilBertModel": {},
        "ElectraModel": {},
        "ErnieModel": {},
        "FNetModel": {},
        "FunnelModel": {"block_sizes": [1, 1]},
        "GemmaForCausalLM": {},
        "GPTJForCausalLM": {},
        "JambaForCausalLM": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
        "LayoutLMModel": {},
        "LlamaForCausalLM": {},
        "LukeModel": {"entity_vocab_size": 10},
        "MambaForCausalLM": {"intermediate_size": 128},
        "MBartModel": {},
        "MegatronBertModel": {},
        "MistralForCausalLM": {},
        "MixtralForCausalLM": {},
        "MobileBertModel": {"embedding_size": 24, "intra_bottleneck_size": 32},
        "MPNetModel": {},
        "MT5ForConditionalGeneration": {},
        "NystromformerModel": {},
        "OPTForCausalLM": {},
        "PegasusModel": {},
        "Qwen2ForCausalLM": {},
        "Qwen2MoeForCausalLM": {},
        "RemBertModel": NO_CACHE,
        "RobertaModel": {},
        "RoFormerModel": NO_CACHE,
        "SqueezeBertModel": {},
        "T5ForConditionalGeneration": {},
        "XLMModel": {},
        "XLMRobertaModel": {},
        "XLNetModel": {"use_mems_eval": False},
    },
}


def original(name: str, settings: dict) -> transformers.PreTrainedModel:
    kind = getattr(transformers, name)
    defaults = kind.config_class().to_dict()
    values = {key: size for key, size in SMALL.items() if key in defaults}
    values |= {key: 1 for key, value in defaults.items() if key.endswith("token_id") and np.max(value or 0) >= 100}
    return kind(kind.config_class(**values | settings))


def port(library: str, name: str, config: transformers.PreTrainedConfig):
    """It is built from the original's settings, as it would be from a config.json."""
    with suppress(ModuleNotFoundError):
        importlib.import_module("stubs")
    models = importlib.import_module(f"{library}.transformers")
    kind = getattr(models, f"{name}Deprecated", None) or getattr(models, name)  # The newer classes need a GPU.
    values = SMALL | {key: getattr(config, key) for key in SMALL if getattr(config, key, None)} | config.to_dict()
    values |= values.get("rope_parameters") or {}
    known = {*inspect.signature(kind.config_class).parameters, "tie_word_embeddings", "rope_parameters"}
    values = {key: value for key, value in values.items() if key in known and value is not None}
    return kind(kind.config_class(**values, fuse_rms_norm=False))


def inputs_of(a, b) -> dict:
    """Two rows of 8 tokens, of which one ends in padding. Only what both sides take."""
    random = np.random.default_rng(0)
    offered = {
        "input_ids": random.integers(5, 100, (2, 8)),
        "attention_mask": (np.arange(8) < np.array([[8], [6]])).astype("int64"),
        "decoder_input_ids": random.integers(5, 100, (2, 5)),
        "pixel_values": random.standard_normal((2, 3, 16, 16), "float32"),
    }
    taken = [inspect.signature(model.forward).parameters for model in (a, b)]
    if "linear_attention" in (getattr(b.config, "layer_types", None) or ()):
        del offered["attention_mask"]  # The port multiplies by it, and Paddle promotes no integers.
    return {key: value for key, value in offered.items() if all(key in each for each in taken)}


def main(library: str, *names: str) -> None:
    # PaddleFormers hides torch from transformers once it is imported.
    originals = {name: original(name, ARCHITECTURES[library][name]) for name in names or ARCHITECTURES[library]}
    for name, b in originals.items():
        start = time.monotonic()
        try:
            a = port(library, name, b.config)
            report = onnxdiff.compare(a, b, inputs_of(a, b), random_weights=True)
        except Exception as error:
            report = f"{type(error).__name__}: {error}"
        print(f"== {name}, {time.monotonic() - start:.0f} s\n{report}\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
