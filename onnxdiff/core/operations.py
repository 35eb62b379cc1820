"""One label for an operation, however a framework spells it."""

import re
from functools import cache

_SYNONYMS = {
    "addmm": "linear",
    "bmm": "matmul",
    "cat": "concat",
    "clamp": "clip",
    "concatenate": "concat",
    "crossentropyloss": "crossentropy",
    "divide": "div",
    "mm": "matmul",
    "multiply": "mul",
    "negative": "neg",
    "permute": "transpose",
    "subtract": "sub",
    "swish": "silu",
    "syncbatchnorm": "batchnorm",
    "truediv": "div",
    "truedivide": "div",
    "upsample": "interpolate",
    "view": "reshape",
    "zeropad": "pad",
}
_OPERATORS = "add|sub|mul|truediv|div|floordiv|mod|pow|matmul|and|or|xor"

_FAMILIES = {
    "activation": "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leakyrelu logsigmoid logsoftmax mish relu "
    "relu6 selu sigmoid silu softmax softplus softshrink softsign tanh tanhshrink",
    "pooling": "adaptiveavgpool adaptivemaxpool avgpool lppool maxpool",
    "reduction": "amax amin logsumexp max mean median min norm prod std sum var",
    "rounding": "ceil floor round trunc",
}
_FAMILY_OF = {member: name for name, members in _FAMILIES.items() for member in members.split()}

LOOKUPS = frozenset({"getitem", "indexselect", "gather"})
CUTTERS = ("detach", "stopgradient", "data")
COMMUTATIVE = frozenset({"add", "mul", "maximum", "minimum"})


@cache
def label(op: str) -> str:
    """`paddle.nn.AvgPool2D` and `torch.nn.functional.avg_pool2d` are both `avgpool`."""
    name = re.sub(rf"^__[ir]({_OPERATORS})__$", r"\1", op.rpartition(".")[2])
    name = re.sub(r"[123]d", "", name.lower()).replace("_", "")
    return _SYNONYMS.get(name, name)


def family(op: str) -> str | None:
    """Operations of one family are easily written for each other."""
    return _FAMILY_OF.get(label(op))


def short_name(op: str) -> str:
    return op.rpartition(".")[2].strip("_")


def is_layer(op: str) -> bool:
    return short_name(op)[:1].isupper()


def is_collective(op: str) -> bool:
    """Whether the call exchanges tensors between ranks, so that it cannot be run alone."""
    return op.rpartition(".")[0].endswith(".distributed")
