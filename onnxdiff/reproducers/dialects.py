"""How each framework spells things. A gap here costs a reproducer, never a wrong one: each is run and checked."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Syntax:
    """Templates for `str.format`."""

    title: str
    tensor: str
    dtype: str
    cast: str
    array: str
    gradient_flag: tuple[str, str]
    """A statement that switches a tensor's gradient off, and one that switches it on."""
    has_gradient: str
    device: str
    accelerator: str
    """What the framework calls `cuda` in a device's name."""
    exporter: str
    seed: str
    parameter: str
    """Statements that make `weight` of an array."""
    parameters: str
    set_rate: str


DIALECTS = {
    "paddle": Syntax(
        title="Paddle",
        tensor="paddle.to_tensor({})",
        dtype='"{}"',
        cast="{}.astype({})",
        array="{}.numpy()",
        gradient_flag=("{}.stop_gradient = True", "{}.stop_gradient = False"),
        has_gradient="not {}.stop_gradient",
        device="paddle.set_device({})",
        accelerator="gpu",
        exporter="paddle2onnx",
        seed="paddle.seed(0)",
        parameter="weight = paddle.create_parameter({0}.shape, {dtype})\nweight.set_value({0})",
        parameters="parameters=[weight]",
        set_rate="optimizer.set_lr(rate)",
    ),
    "torch": Syntax(
        title="torch",
        tensor="torch.tensor({})",
        dtype="torch.{}",
        cast="{}.to({})",
        array="{}.detach().cpu().numpy()",
        gradient_flag=("{}.requires_grad_(False)", "{}.requires_grad_()"),
        has_gradient="{}.requires_grad",
        device="torch.set_default_device({})",
        accelerator="cuda",
        exporter="torch.onnx",
        seed="torch.manual_seed(0)",
        parameter="weight = torch.nn.Parameter(torch.tensor({0}))",
        parameters="[weight]",
        set_rate='optimizer.param_groups[0]["lr"] = rate',
    ),
}

FROM_DATA = frozenset({"to_tensor", "as_tensor", "asarray", "from_numpy", "tensor", "assign"})
PROPERTIES = {
    "paddle": frozenset({"T", "mT", "data"}),
    "torch": frozenset({"T", "mT", "H", "mH", "data", "real", "imag"}),
}
STAND_INS = {"paddle.Tensor.stop_gradient": "paddle.Tensor.detach"}
DETACHING = frozenset({"detach", "data", "stop_gradient"})
BINARY_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"},
    **{"matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
UNARY_OPERATORS = {"neg": "-{}", "pos": "+{}", "invert": "~{}", "abs": "abs({})"}
TORCH_OPERATOR_METHODS: dict[str, dict[str, int | None]] = {
    "add": {"alpha": 1},
    "sub": {"alpha": 1},
    "mul": {},
    "div": {"rounding_mode": None},
    "matmul": {},
}
"""torch records `x + y` as a method. These are the arguments with which the method is just the operator."""
BY_POSITION = {
    "einsum": ("equation", "*operands"),
    "where": ("condition", "input", "x", "other", "y"),
    "meshgrid": ("*tensors", "*args"),
    "broadcast_tensors": ("*tensors",),
}
"""Functions whose arguments take no keyword."""

RESHAPES = frozenset({"reshape", "view", "reshape_"})
SHAPE_ARGUMENTS = ("shape", "size", "shape_or_dtype")
FEATURE_ARGUMENTS = frozenset(
    {"in_channels", "out_channels", "in_features", "out_features", "num_features", "num_channels", "num_parameters"}
    | {"normalized_shape"}
)
LEADING_ARGUMENTS = FEATURE_ARGUMENTS | {"kernel_size", "num_groups", "output_size", "start_dim"}
GROUP_ARGUMENTS = frozenset({"groups", "num_groups", "upscale_factor"})
WINDOW_ARGUMENTS = frozenset({"kernel_size", "kernel_sizes", "downscale_factor"})
RECURRENT_ROLE = ("weight_hh", "w_hh", "params")

PADDLE_LAYER_TENSORS = re.compile(r"_?(weight|bias|mean|scale|pos_weight)(_\w+)?|_variance")
"""The roles that are a layer's attributes. The others are arguments of its `forward`."""
PADDLE_FORWARD_ARGUMENTS = frozenset(
    {"initial_states", "sequence_length", "states", "path_table", "path_code", "norm_by_times"}
)
PADDLE_OPTIONAL_TENSORS = {
    "bias_attr": (re.compile(r"Conv.*|Linear|Bilinear|(Sync)?BatchNorm.*|(Group|Layer|Instance)Norm.*"), {"bias"}),
    "weight_attr": (re.compile(r"(Sync)?BatchNorm.+|(Group|Layer|Instance)Norm.*"), {"weight", "scale"}),
}
"""The constructor's argument that leaves a tensor out, the layers that have it, and the tensor's roles."""
NESTED_RESULTS = {"paddle.nn.LSTM": "{}, ({}, {})", "paddle.nn.LSTMCell": "{}, ({}, {})"}

_TORCH_LAYERS = {
    r"(Sync)?BatchNorm.*": "nn.functional.batch_norm",
    r"InstanceNorm.*": "nn.functional.instance_norm",
    r".*Pad\dd": "nn.functional.pad",
    r"Upsampl.*": "nn.functional.interpolate",
    "ReLU6": "nn.functional.hardtanh",
    "LeakyReLU": "nn.functional.leaky_relu",
    "LogSigmoid": "nn.functional.logsigmoid",
    "Softmax2d": "nn.functional.softmax",
    "CrossEntropyLoss": "nn.functional.cross_entropy",
    "BCELoss": "nn.functional.binary_cross_entropy",
    "BCEWithLogitsLoss": "nn.functional.binary_cross_entropy_with_logits",
    "KLDivLoss": "nn.functional.kl_div",
    "MultiheadAttention": "nn.functional.multi_head_attention_forward",
    "Flatten": "Tensor.flatten",
    "Unflatten": "Tensor.unflatten",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "LSTM": "lstm",
    "GRU": "gru",
    "RNN": "rnn_tanh",
    "LSTMCell": "lstm_cell",
    "GRUCell": "gru_cell",
    "RNNCell": "rnn_tanh_cell",
}
TORCH_PACKED_WEIGHTS = frozenset({"torch.nn.LSTM", "torch.nn.GRU", "torch.nn.RNN"})


def layer_of(op: str) -> str | None:
    """`Conv2d` for `torch.nn.Conv2d`, and None for a function."""
    found = re.fullmatch(r"\w+\.nn\.([A-Z]\w*)", op)
    return found[1] if found else None


def torch_function(layer: str) -> str:
    """torch's calls are functions, also those that are named after their layer."""
    if known := next((name for pattern, name in _TORCH_LAYERS.items() if re.fullmatch(pattern, layer)), None):
        return f"torch.{known}"
    words = layer if layer.endswith("LU") else re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", layer)
    return f"torch.nn.functional.{words.lower()}"
