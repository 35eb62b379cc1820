"""A Llama in Paddle, with other names than Hugging Face's and with packed projections."""

import paddle
from paddle import nn


class Norm(nn.Layer):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.gain, self.epsilon = self.create_parameter([width]), epsilon

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.gain * (x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.epsilon))


class Block(nn.Layer):
    def __init__(self, config: dict) -> None:
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.heads, self.groups = config["num_attention_heads"], config["num_key_value_heads"]
        self.size = width // self.heads
        self.first, self.second = (Norm(width, config["rms_norm_eps"]) for _ in range(2))
        self.qkv = nn.Linear(width, width + 2 * self.groups * self.size, bias_attr=False)
        self.out = nn.Linear(width, width, bias_attr=False)
        self.gate_up = nn.Linear(width, 2 * inner, bias_attr=False)
        self.down = nn.Linear(inner, width, bias_attr=False)

    def forward(self, x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
        def rotated(part: paddle.Tensor) -> paddle.Tensor:
            low, high = part.chunk(2, -1)
            return part * cos + paddle.concat([-high, low], -1) * sin

        parts = self.qkv(self.first(x)).split([each * self.size for each in (self.heads, self.groups, self.groups)], -1)
        q, k, v = (part.reshape([0, 0, -1, self.size]).transpose([0, 2, 1, 3]) for part in parts)
        q, k = rotated(q), rotated(k)
        k, v = (part.repeat_interleave(self.heads // self.groups, 1) for part in (k, v))
        weights = nn.functional.softmax(paddle.matmul(q, k, transpose_y=True) * self.size**-0.5 + mask)
        x = x + self.out((weights @ v).transpose([0, 2, 1, 3]).flatten(2))
        gate, up = self.gate_up(self.second(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * up)


class Llama(nn.Layer):
    def __init__(self, config: dict) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.blocks = nn.LayerList(Block(config) for _ in range(config["num_hidden_layers"]))
        self.norm = Norm(config["hidden_size"], config["rms_norm_eps"])
        self.base = config["rope_parameters"]["rope_theta"]

    def forward(self, ids: paddle.Tensor) -> paddle.Tensor:
        length, size = ids.shape[1], self.blocks[0].size
        angles = paddle.arange(length, dtype="float32")[:, None] * paddle.to_tensor(
            [self.base ** (-2 * each / size) for each in range(size // 2)] * 2
        )
        x, shared = self.embedding(ids), (angles.cos(), angles.sin(), paddle.full([length] * 2, -1e9).triu(1))
        for block in self.blocks:
            x = block(x, *shared)
        return paddle.matmul(self.norm(x), self.embedding.weight, transpose_y=True)
