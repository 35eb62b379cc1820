"""All that a converter imports from onnxdiff. These names keep working in every release."""

from onnxdiff.core.capture import Arguments
from onnxdiff.core.converter import (
    BackwardSwitch,
    Compiler,
    Compiling,
    Converter,
    DeviceSwitch,
    Differentiable,
    Example,
    GradientSwitch,
    KernelProfiler,
    LargeWeights,
    Listener,
    LoopListener,
    MemorySwitch,
    Model,
    Operation,
    Optimizer,
    PatchSwitch,
    Setting,
    Statistics,
    Tensor,
    ThreadSettings,
    Trainable,
    Traits,
)
from onnxdiff.core.fragment import OPSET
from onnxdiff.core.framework import Framework, LayerSyntax, SavedProgram, Syntax
from onnxdiff.core.nested import leaves, map_leaves, select
from onnxdiff.core.registry import not_installed
from onnxdiff.errors import NotEvaluable, OnnxdiffError, short_reason
from onnxdiff.reference.runtime import provider

__all__ = [
    "OPSET",
    "Arguments",
    "BackwardSwitch",
    "Compiler",
    "Compiling",
    "Converter",
    "DeviceSwitch",
    "Differentiable",
    "Example",
    "Framework",
    "GradientSwitch",
    "KernelProfiler",
    "LargeWeights",
    "LayerSyntax",
    "Listener",
    "LoopListener",
    "MemorySwitch",
    "Model",
    "NotEvaluable",
    "OnnxdiffError",
    "Operation",
    "Optimizer",
    "PatchSwitch",
    "SavedProgram",
    "Setting",
    "Statistics",
    "Syntax",
    "Tensor",
    "ThreadSettings",
    "Trainable",
    "Traits",
    "leaves",
    "map_leaves",
    "not_installed",
    "provider",
    "select",
    "short_reason",
]
