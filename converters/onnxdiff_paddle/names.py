"""Which of Paddle's functions, methods and layers are calls."""

import importlib
import inspect
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import paddle

# A function that stands in several namespaces is named after the first.
_NAMESPACES = (
    "paddle",
    "paddle.nn.functional",
    "paddle.fft",
    "paddle.linalg",
    "paddle.signal",
    "paddle.vision.ops",
    "paddle.incubate.nn.functional",
    "paddle.tensor",
    "paddle.compat",
    "paddle.compat.nn.functional",
    "paddle.nn.functional.flash_attention",
    "paddle.nn.quant",
    "paddle.incubate",
    "paddle.incubate.nn.memory_efficient_attention",
)
_LAYER_NAMESPACES = ("paddle.nn", "paddle.compat.nn")
_COMPUTING_MODULES = (
    "paddle.tensor.",
    "paddle.nn.functional.",
    "paddle.fft",
    "paddle.signal",
    "paddle.vision.ops",
    "paddle.incubate.nn.functional.",
    "paddle.incubate.nn.memory_efficient_attention",
    "paddle.incubate.operators.softmax_mask_fuse",
    "paddle.nn.quant.quantized_linear",
    "paddle.audio.functional.",
    "paddle.compat",
    "paddle.base.dygraph.generated_tensor_methods_patch",
)

ARRAY_READS = ("numpy", "tolist", "__array__", "__dlpack__")
NUMBER_READS = ("item", "__bool__", "__nonzero__", "__int__", "__index__", "__float__", "__complex__")
ADDRESS_READS = ("data_ptr",)
# These look at values without letting them into the computation.
UNRECORDED_METHODS = ("__repr__", "__str__", "__format__", "__deepcopy__", "backward")
COMPUTING_PROPERTIES = ("T", "mT", "data")

_BINARY = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_OPERATORS = {
    f"__{name}__"
    for name in (
        *_BINARY,
        *(f"r{name}" for name in _BINARY),
        *("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "getitem", "setitem"),
    )
}
_BOOKKEEPING = frozenset(
    """
    apply apply_ broadcast_shape broadcast_shapes clear_grad clear_gradient create_array create_parameter create_tensor
    dense_dim dim element_size get_device get_map_tensor get_selected_rows get_strides get_tensor gradient
    is_coalesced is_complex is_contiguous is_dense is_dist is_floating_point is_integer is_same_shape is_selected_rows
    is_sparse is_sparse_coo is_sparse_csr is_tensor ndimension nnz reconstruct_from_ register_hook requires_grad_
    retain_grads rows sdp_kernel set_printoptions set_string_list set_tensor set_vocab sparse_dim stride value
    array_length array_read array_write detach_
    """.split()  # noqa: SIM905
).union(ARRAY_READS, NUMBER_READS, ADDRESS_READS, UNRECORDED_METHODS)
# The functions of `paddle.compat` that have torch's arguments in place of Paddle's.
_COMPAT = ("linear", "max", "median", "min", "nanmedian", "pad", "sort", "split", "unfold")

_COMPOSITE_MODULES = ("paddle.nn.layer.layers", "paddle.nn.layer.container", "paddle.nn.layer.transformer")
_COMPOSITE_LAYERS = (paddle.nn.RNN, paddle.nn.BiRNN)


def public_functions() -> dict[FunctionType, str]:
    """Each function that computes tensors, with its dotted name."""
    names: dict[FunctionType, str] = {paddle.grad: "paddle.grad"}
    for namespace in _NAMESPACES:
        found = [
            (name, value)
            for name, value in _members(namespace).items()
            if isinstance(value, FunctionType)
            and value.__module__.startswith(_COMPUTING_MODULES)
            and not name.startswith(("_", "monkey_patch"))
            and name not in _BOOKKEEPING
            and (not value.__module__.startswith("paddle.compat") or (name in _COMPAT and "compat" in namespace))
            and (namespace != "paddle" or not value.__module__.startswith("paddle.nn."))
        ]
        # Of two aliases, such as `concat` and `cat`, the function's own name comes first.
        for name, function in sorted(found, key=lambda item: item[0] != item[1].__name__.lstrip("_")):
            names.setdefault(function, f"{namespace}.{name}")
    return names


def _members(namespace: str) -> dict[str, Any]:
    try:
        return vars(importlib.import_module(namespace))
    except ModuleNotFoundError:  # Older releases lack `paddle.compat`, or its layers.
        return {}


def kernels() -> Iterator[tuple[ModuleType, str, str]]:
    """The compiled entry points, as module, attribute and dotted name.

    Those of `_C_ops` catch whatever passes no public function. Some are also public, as `paddle.tensor.matmul` is.
    """
    compiled = {
        id(value)
        for name, value in vars(paddle._C_ops).items()
        if isinstance(value, BuiltinFunctionType) and not name.startswith("_")
    }
    for module in _modules_with_kernels():
        for name in [name for name, value in vars(module).items() if id(value) in compiled]:
            public = module is not paddle._C_ops and hasattr(paddle, name)
            yield module, name, f"paddle.{name}" if public else f"paddle._C_ops.{name}"


def _modules_with_kernels() -> list[ModuleType]:
    homes = ("paddle._C_ops", "paddle.tensor", "paddle.nn.", "paddle.linalg", "paddle.vision.")
    return [sys.modules[name] for name in list(sys.modules) if name.startswith(homes)]


def namespaces() -> list[ModuleType | type]:
    """The modules and classes in which the functions here look."""
    public = [sys.modules[name] for name in (*_NAMESPACES, *_LAYER_NAMESPACES) if name in sys.modules]
    return [paddle.Tensor, paddle.autograd.PyLayer, *public, *_modules_with_kernels(), *_layer_classes()]


def tensor_methods() -> list[str]:
    return [
        name
        for name, value in vars(paddle.Tensor).items()
        if inspect.isroutine(value) and (name in _OPERATORS or not name.startswith("_")) and name not in _BOOKKEEPING
    ]


def is_builtin_leaf(layer_class: type) -> bool:
    return layer_class.__module__ == "paddle.compat.nn" or (
        layer_class.__module__.startswith("paddle.nn.layer.")
        and layer_class.__module__ not in _COMPOSITE_MODULES
        and layer_class not in _COMPOSITE_LAYERS
    )


def leaf_forwards() -> set[FunctionType]:
    """The `forward` of each built-in layer that is one call."""
    return {vars(each)["forward"] for each in _layer_classes() if is_builtin_leaf(each) and "forward" in vars(each)}


def _layer_classes() -> list[type]:
    exported = [x for home in _LAYER_NAMESPACES for x in _members(home).values() if isinstance(x, type)]
    return list(dict.fromkeys(base for each in exported for base in each.__mro__))
