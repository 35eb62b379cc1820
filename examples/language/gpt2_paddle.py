"""distilgpt2 from Paddle's own encoder layers: separate q, k and v, and one additive mask."""

import numpy as np
import paddle
import paddle.nn.functional as F
from checkpoints import pretrained
from paddle import nn

WIDTH, HEADS, LAYERS = 768, 12, 6


def gelu_tanh(x):
    return F.gelu(x, approximate=True)


class GPT2(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50257, WIDTH)
        self.positions = nn.Embedding(1024, WIDTH)
        self.layers = nn.LayerList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, normalize_before=True) for _ in range(LAYERS)
        )
        for layer in self.layers:
            layer.activation = gelu_tanh
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, input_ids, attention_mask):
        length = input_ids.shape[1]
        x = self.words(input_ids) + self.positions(paddle.arange(length))
        visible = paddle.tril(paddle.ones([length, length])) * attention_mask.astype("float32").unsqueeze([1, 2])
        mask = (visible - 1) * 1e9
        for layer in self.layers:
            x = layer(x, mask)
        return {"logits": paddle.matmul(self.norm(x), self.words.weight, transpose_y=True)}


def converted(source):
    """GPT-2 stores its matrices as [in, out], as Paddle does, so none is transposed."""
    state = {"words.weight": source["wte.weight"], "positions.weight": source["wpe.weight"]}
    names = {
        "norm1": "ln_1",
        "norm2": "ln_2",
        "self_attn.out_proj": "attn.c_proj",
        "linear1": "mlp.c_fc",
        "linear2": "mlp.c_proj",
    }
    for kind in ("weight", "bias"):
        state[f"norm.{kind}"] = source[f"ln_f.{kind}"]
        for i in range(LAYERS):
            state |= {f"layers.{i}.{own}.{kind}": source[f"h.{i}.{other}.{kind}"] for own, other in names.items()}
            parts = np.split(source[f"h.{i}.attn.c_attn.{kind}"], 3, axis=-1)
            state |= {f"layers.{i}.self_attn.{name}_proj.{kind}": part for name, part in zip("qkv", parts, strict=True)}
    return {name: np.ascontiguousarray(array) for name, array in state.items()}


def build():
    model = GPT2()
    source = pretrained("distilbert/distilgpt2")
    model.set_state_dict(converted({name.removeprefix("transformer."): array for name, array in source.items()}))
    return model


def build_with_fault():
    model = build()
    model.layers[3].activation = F.gelu
    return model
