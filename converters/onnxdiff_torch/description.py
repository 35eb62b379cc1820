"""What the engine's messages and reproducers know of torch. This module does not import it."""

import re

from onnxdiff.converter import OPSET, Framework, Spelling, Syntax

_FUNCTIONS = {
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
_EXPORT = f"""\
options = dict(dynamo=True, optimize=False, opset_version={OPSET}, verbose=False)
exported = torch.onnx.export(Calls().eval(), inputs(), **options)
return exported(*inputs())[0].numpy()  # torch runs it in ONNX Runtime."""


def _as_written(op: str, roles: list[str]) -> tuple[str, list[str]]:
    """torch's calls are functions, also those that are named after their layer."""
    if not (found := re.fullmatch(r"torch\.nn\.([A-Z]\w*)", op)):
        return op, roles
    if (layer := found[1]) in ("LSTM", "GRU", "RNN"):
        weights = [at for at, role in enumerate(roles) if role.startswith(("weight_", "bias_"))]
        roles = [f"params.{weights.index(at)}" if at in weights else role for at, role in enumerate(roles)]
    if known := next((name for pattern, name in _FUNCTIONS.items() if re.fullmatch(pattern, layer)), None):
        return f"torch.{known}", roles
    words = layer if layer.endswith("LU") else re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", layer)
    return f"torch.nn.functional.{words.lower()}", roles


FRAMEWORK = Framework(
    "torch",
    "torch",
    tf32_switches={
        "conv": 'Set torch.backends.cudnn.conv.fp32_precision = "ieee".',
        "rnn": 'Set torch.backends.cudnn.rnn.fp32_precision = "ieee".',
        "matmul": 'Set torch.backends.cuda.matmul.fp32_precision = "ieee".',
    },
    autocast_switch="Run this layer in float32, under torch.autocast(device_type, enabled=False).",
    determinism="Call torch.use_deterministic_algorithms(True).",
    initialisers={
        "constant": "torch.nn.init.constant_(tensor, {0})",
        "uniform": "torch.nn.init.uniform_(tensor, {0}, {1})",
        "normal": "torch.nn.init.normal_(tensor, {0}, {1})",
        "truncated": "torch.nn.init.trunc_normal_(tensor, {0}, {1}, {2}, {3})",
    },
    settings={
        "conv": ("cudnn.conv.fp32_precision",),
        "conv on cpu": ("mkldnn.conv.fp32_precision",),
        "matmul": ("cuda.matmul.fp32_precision",),
        "matmul on cpu": ("mkldnn.matmul.fp32_precision",),
        "rnn": ("cudnn.rnn.fp32_precision",),
        "cudnn": ("cudnn.enabled",),
        "search": ("cudnn.benchmark",),
        "determinism": ("deterministic_algorithms", "cudnn.deterministic"),
    },
    spellings=(Spelling("approximate", "approximate", lambda v: v == "tanh", lambda v: "tanh" if v else "none"),),
    built_in={
        "hardsigmoid": {"slope": 1 / 6, "offset": 0.5},
        "interpolate": {"align_mode": 0},
        "dropout": {"mode": "upscale_in_train"},
        "conv": {"padding_mode": "zeros"},
        "selu": {"scale": 1.0507009873554805, "alpha": 1.6732632423543772},
        "median": {"mode": "min"},
        "nanmedian": {"mode": "min"},
        "smoothl1loss": {"is_huber": False},
    },
    rounds_like_torch=True,
    syntax=Syntax(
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
        properties=frozenset({"T", "mT", "H", "mH", "data", "real", "imag"}),
        as_written=_as_written,
        operator_methods={
            "add": {"alpha": 1},
            "sub": {"alpha": 1},
            "mul": {},
            "div": {"rounding_mode": None},
            "matmul": {},
        },
        foreign_operators=r"torch\.ops\.(?!aten\.)",
        own_export=("torch.nn.Module", _EXPORT),
    ),
)
