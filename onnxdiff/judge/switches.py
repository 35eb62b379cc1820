"""What turns reduced precision off, in each framework's words."""

from onnxdiff.core.operations import label

FORMAT_NAMES = {"tf32": "TF32", "float16": "float16", "bfloat16": "bfloat16"}

_TF32 = {
    ("torch", "conv"): 'Set torch.backends.cudnn.conv.fp32_precision = "ieee".',
    ("torch", "rnn"): 'Set torch.backends.cudnn.rnn.fp32_precision = "ieee".',
    ("torch", "matmul"): 'Set torch.backends.cuda.matmul.fp32_precision = "ieee".',
}
_TF32_ANYWHERE = "Set the environment variable NVIDIA_TF32_OVERRIDE=0 before the process starts."
_AUTOCAST = {
    "torch": "Run this layer in float32, under torch.autocast(device_type, enabled=False).",
    "paddle": "Run this layer in float32, under paddle.amp.auto_cast(enable=False).",
}
_KINDS = {"conv": "conv", "convtranspose": "conv", "gru": "rnn", "lstm": "rnn", "rnn": "rnn"}


def switch(framework: str, op: str, precision: str) -> str:
    if precision != "tf32":
        return _AUTOCAST.get(framework, "Run this layer in float32.")
    return _TF32.get((framework, _KINDS.get(label(op), "matmul")), _TF32_ANYWHERE)
