"""bert-base-uncased from Paddle's own TransformerEncoder."""

import numpy as np
import paddle
from checkpoints import pretrained
from paddle import nn

WIDTH, HEADS, LAYERS, EPSILON = 768, 12, 12, 1e-12


class Bert(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30522, WIDTH)
        self.positions = nn.Embedding(512, WIDTH)
        self.segments = nn.Embedding(2, WIDTH)
        self.norm = nn.LayerNorm(WIDTH, EPSILON)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, activation="gelu", layer_norm_eps=EPSILON)
        self.encoder = nn.TransformerEncoder(layer, LAYERS)
        self.pooler = nn.Linear(WIDTH, WIDTH)

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        if token_type_ids is None:
            token_type_ids = paddle.zeros_like(input_ids)
        position_ids = paddle.cumsum(paddle.ones_like(input_ids), axis=-1) - 1
        x = self.norm(self.words(input_ids) + self.positions(position_ids) + self.segments(token_type_ids))
        x = self.encoder(x, (1 - attention_mask.astype("float32").unsqueeze([1, 2])) * -1e4)
        return x, paddle.tanh(self.pooler(x[:, 0]))


def converted(source):
    tables = {"words": "word", "positions": "position", "segments": "token_type"}
    state = {f"{own}.weight": source[f"embeddings.{other}_embeddings.weight"] for own, other in tables.items()}
    linears, norms = {"pooler": "pooler.dense"}, {"norm": "embeddings.LayerNorm"}
    for i in range(LAYERS):
        own, other = f"encoder.layers.{i}", f"encoder.layer.{i}"
        linears |= {f"{own}.self_attn.{n[0]}_proj": f"{other}.attention.self.{n}" for n in ("query", "key", "value")}
        linears[f"{own}.self_attn.out_proj"] = f"{other}.attention.output.dense"
        linears |= {f"{own}.linear1": f"{other}.intermediate.dense", f"{own}.linear2": f"{other}.output.dense"}
        norms |= {f"{own}.norm1": f"{other}.attention.output.LayerNorm", f"{own}.norm2": f"{other}.output.LayerNorm"}
    for own, other in linears.items():
        state[f"{own}.weight"] = np.ascontiguousarray(source[f"{other}.weight"].T)
        state[f"{own}.bias"] = source[f"{other}.bias"]
    for own, other in norms.items():
        state[f"{own}.weight"], state[f"{own}.bias"] = source[f"{other}.gamma"], source[f"{other}.beta"]
    return state


def build():
    model = Bert()
    source = pretrained("google-bert/bert-base-uncased")
    model.set_state_dict(converted({name.removeprefix("bert."): array for name, array in source.items()}))
    return model


def build_with_fault():
    """The key matrix of the 9th layer is loaded without its transpose."""
    model = build()
    weight = model.encoder.layers[8].self_attn.k_proj.weight
    weight.set_value(np.ascontiguousarray(weight.numpy().T))
    return model
