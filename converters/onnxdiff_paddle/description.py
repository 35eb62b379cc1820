"""What the engine's messages and reproducers know of Paddle. This module does not import it."""

import re
from pathlib import Path
from typing import Any

from onnxdiff.converter import Framework, LayerSyntax, OnnxdiffError, SavedProgram, Spelling, Syntax

_FORWARD_ARGUMENTS = {"initial_states", "sequence_length", "states", "path_table", "path_code", "norm_by_times"}


def _program_files(path: Path) -> list[Path]:
    """`paddle.jit.save` is given a name with no suffix."""
    if not path.is_file():
        path = Path(f"{path}.pdiparams")
    if not path.is_file() or path.suffix.lower() not in (".json", ".pdiparams", ".pdmodel"):
        return []
    for program in (path, path.with_suffix(".json"), path.with_suffix(".pdmodel")):
        if program.suffix.lower() != ".pdiparams" and program.is_file():
            return [program, path.with_suffix(".pdiparams")]
    raise OnnxdiffError(f"{path} has no .json or .pdmodel program beside it. Save the model with paddle.jit.save.")


def _complement(value: Any) -> Any:
    return round(1 - value, 12) if isinstance(value, int | float) else value


FRAMEWORK = Framework(
    "paddle",
    "Paddle",
    autocast_switch="Run this layer in float32, under paddle.amp.auto_cast(enable=False).",
    determinism="Set FLAGS_cudnn_deterministic=1 and FLAGS_embedding_deterministic=1 in the environment.",
    initialisers={
        "constant": "paddle.ParamAttr(initializer=paddle.nn.initializer.Constant({0}))",
        "uniform": "paddle.ParamAttr(initializer=paddle.nn.initializer.Uniform({0}, {1}))",
        "normal": "paddle.ParamAttr(initializer=paddle.nn.initializer.Normal({0}, {1}))",
        "truncated": "paddle.ParamAttr(initializer=paddle.nn.initializer.TruncatedNormal({0}, {1}, {2}, {3}))",
    },
    settings={
        "conv": ("FLAGS_cudnn_allow_tf32", "cudnn_switch"),
        "matmul": ("FLAGS_cublas_allow_tf32", "cublas_switch"),
        "search": ("FLAGS_cudnn_exhaustive_search",),
        "determinism": ("FLAGS_cudnn_deterministic",),
        "compatible": ("FLAGS_use_accuracy_compatible_kernel",),
        "onednn": ("FLAGS_use_onednn", "FLAGS_use_mkldnn"),
        "strides": ("FLAGS_use_stride_kernel",),
    },
    momentum_is_kept_share=True,
    spellings=(
        Spelling("approximate", "approximate", lambda v: v in (True, "tanh"), bool),
        Spelling("causal", "is_causal"),
        Spelling("strides", "stride"),
        Spelling("dilations", "dilation"),
        Spelling("momentum", "momentum", _complement, _complement, "batchnorm"),
    ),
    built_in={"avgpool": {"divisor_override": None}, "maxpool": {"dilation": 1}, "interpolate": {"antialias": False}},
    takes_aliases=True,
    syntax=Syntax(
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
        properties=frozenset({"T", "mT", "data"}),
        as_written=lambda op, roles: ("paddle.Tensor.detach" if op == "paddle.Tensor.stop_gradient" else op, roles),
        always_names_device=True,  # It would take a GPU if it saw one.
        strided="paddle.as_strided({}, {shape}, {strides}, {bytes}).detach()",
        layers=LayerSyntax(
            re.compile(r"_?(weight|bias|mean|scale|pos_weight)(_\w+)?|_variance"),
            lambda layer: _FORWARD_ARGUMENTS | ({"output_size"} if "Transpose" in layer else set()),
            {
                "bias_attr": (
                    re.compile(r"Conv.*|Linear|Bilinear|(Sync)?BatchNorm.*|(Group|Layer|Instance)Norm.*"),
                    {"bias"},
                ),
                "weight_attr": (re.compile(r"(Sync)?BatchNorm.+|(Group|Layer|Instance)Norm.*"), {"weight", "scale"}),
            },
        ),
        clipping=(r"grad_clip=(ClipGradBy[A-Za-z]+)\(([-+.\de]+)\)", "paddle.nn.{}({})"),
        nested_results={"paddle.nn.LSTM": "{}, ({}, {})", "paddle.nn.LSTMCell": "{}, ({}, {})"},
    ),
    program=SavedProgram(
        _program_files,
        "onnxdiff_paddle.inference",
        ("paddle", "paddle2onnx"),
        "Name the .json or .pdmodel file that paddle.jit.save wrote, or compare the model's Python source.",
    ),
)
