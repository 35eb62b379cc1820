"""Names of operations and arguments that reproducers treat apart. A gap here costs a reproducer, never a wrong one."""

FROM_DATA = frozenset({"to_tensor", "as_tensor", "asarray", "from_numpy", "tensor", "assign"})
DETACHING = frozenset({"detach", "data", "stop_gradient"})
BINARY_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"},
    **{"matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
UNARY_OPERATORS = {"neg": "-{}", "pos": "+{}", "invert": "~{}", "abs": "abs({})"}
BY_POSITION = {
    "einsum": ("equation", "*operands"),
    "where": ("condition", "input", "x", "other", "y"),
    "meshgrid": ("*tensors", "*args"),
    **dict.fromkeys(("broadcast_tensors", "block_diag", "cartesian_prod"), ("*tensors",)),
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
