"""The sizes of three published models and of a tiny one, as arguments of a Llama's configuration."""

import os

_NAMES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads".split()  # noqa: SIM905
_SIZES = {
    "tiny": (200, 64, 112, 2, 4, 2),
    "135M": (49152, 576, 1536, 30, 9, 3),  # SmolLM2-135M
    "500M": (151936, 896, 4864, 24, 14, 2),  # Qwen2.5-0.5B
    "1.5B": (151936, 1536, 8960, 28, 12, 2),  # Qwen2.5-1.5B
}
CONFIG = {
    **dict(zip(_NAMES, _SIZES[os.environ["LLAMA"]], strict=True)),
    "max_position_embeddings": 2048 if os.environ["LLAMA"] == "tiny" else 64,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
