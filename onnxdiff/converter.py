"""All that the author of a converter imports from onnxdiff. Start from `Converter`."""

from onnxdiff.core.capture import Arguments
from onnxdiff.core.converter import (
    Catalogue,
    Compiler,
    Converter,
    Example,
    Listener,
    LoopListener,
    LoopRecorder,
    Model,
    Operation,
    Optimizer,
    ReadInto,
    Served,
    Setting,
    Statistics,
    Tensor,
    Traits,
)
from onnxdiff.core.fragment import OPSET
from onnxdiff.core.framework import Framework, LayerSyntax, SavedProgram, Spelling, Syntax
from onnxdiff.core.nested import leaves, map_leaves, select
from onnxdiff.core.registry import not_installed
from onnxdiff.errors import ExportFailure, NotEvaluable, OnnxdiffError, short_reason
from onnxdiff.reference.runtime import provider

__all__ = [
    "OPSET",
    "Arguments",
    "Catalogue",
    "Compiler",
    "Converter",
    "Example",
    "ExportFailure",
    "Framework",
    "LayerSyntax",
    "Listener",
    "LoopListener",
    "LoopRecorder",
    "Model",
    "NotEvaluable",
    "OnnxdiffError",
    "Operation",
    "Optimizer",
    "ReadInto",
    "SavedProgram",
    "Served",
    "Setting",
    "Spelling",
    "Statistics",
    "Syntax",
    "Tensor",
    "Traits",
    "leaves",
    "map_leaves",
    "not_installed",
    "provider",
    "select",
    "short_reason",
]
