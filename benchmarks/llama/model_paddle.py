import stubs  # noqa: F401  (PaddleFormers imports only after it)
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM
from shapes import CONFIG


def build():
    return LlamaForCausalLM(LlamaConfig(**CONFIG, fuse_rms_norm=False))


def faulty():
    model = build()
    norm = model.model.layers[len(model.model.layers) // 2].post_attention_layernorm
    norm.variance_epsilon = 1e-2
    return model
