"""Export many calls as one straight-line program, and cut it into one model for each."""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache
from itertools import accumulate, islice
from typing import Any
from unittest import mock

import onnx
import torch
from torch.onnx._internal.exporter import _core, _registration

from onnxdiff.converter import OPSET, Example, ExportFailure, short_reason
from onnxdiff_torch.autocast import autocasting, computing_dtypes
from onnxdiff_torch.functions import exporting, ran_under_autocast
from onnxdiff_torch.split import Splitter

_UNTRANSLATED = "pkg.torch.ops"
_SPLITS = frozenset(
    f"{owner}.{name}" for owner in ("torch", "torch.Tensor") for name in ("split", "split_with_sizes", "chunk")
)
_LARGEST_GROUPED = 1 << 24  # elements
_one_at_a_time = threading.Lock()
# The exporter parses the source of all its translations for each export, which takes most of a small one's time.
_registry = cache(_registration.ONNXRegistry.from_torchlib)


def export(examples: Sequence[Example]) -> list[onnx.ModelProto | str]:
    real = [_with_its_casts(example) for example in examples if not _is_complex(example)]
    with _one_at_a_time, _exporter_settings():
        outcomes = iter(_export_or_halve(real) if real else ())
    return ["ONNX has no operators for complex tensors" if _is_complex(each) else next(outcomes) for each in examples]


def _is_complex(example: Example) -> bool:
    return any(each.dtype.startswith("complex") for each in example.traits + example.results)


def _with_its_casts(example: Example) -> Example:
    """The call with autocast's casts written out."""
    if not ran_under_autocast(example.operation) or example.written:
        return example
    try:
        dtypes = computing_dtypes(example)
    except Exception:
        return example  # The trace or the audit then finds what is wrong with it.

    def outputs(operands: Sequence[torch.Tensor], is_tensor: Callable[[Any], bool]) -> list[torch.Tensor]:
        cast = [x if x.dtype == dtype else x.to(dtype) for x, dtype in zip(operands, dtypes, strict=True)]
        return example.outputs(cast, is_tensor)

    return replace(example, outputs=outputs)


class _Program(torch.nn.Module):
    """A call that cannot be traced is left out, and the trace goes on."""

    def __init__(self, examples: Sequence[Example], refusals: dict[int, str]) -> None:
        super().__init__()
        # In closures, since torch.export undoes what a trace does to a module's attributes.
        self.examples = lambda: examples
        self.refuse = refusals.__setitem__

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        remaining, outputs = iter(inputs), []
        for index, example in enumerate(self.examples()):
            operands = list(islice(remaining, len(example.traits)))
            for position in example.written:
                operands[position] = operands[position].clone()
            try:
                results = _results(example, operands)
                if len(results) != len(example.results):
                    raise ValueError("the number of its results depends on the data")
            except Exception as error:
                self.refuse(index, ExportFailure(f"torch.export cannot trace it ({short_reason(error)})", error))
            else:
                outputs += results
        return outputs


def _results(example: Example, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The exporter writes a split with ONNX sequences, which hide the shapes. Slices say the same."""
    axis = example.operation.arguments.get("dim")
    if "grouped_mm" in example.operation.name and [x.ndim for x in operands] == [2, 3, 1]:
        return [_grouped_product(*operands)]
    if example.operation.name not in _SPLITS or len(operands) != 1 or not isinstance(axis, int):
        return example.outputs(operands, torch.is_tensor)
    sizes = [result.shape[axis] for result in example.results]
    starts = accumulate(sizes, initial=0)
    return [operands[0].narrow(axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def _grouped_product(rows: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """ONNX has no grouped product. So every row meets every matrix, and keeps the result of its own group."""
    if len(stack) * len(rows) * stack.shape[-1] > _LARGEST_GROUPED:
        raise ValueError("it is too large to write out")
    positions = torch.arange(len(rows))
    groups = (positions[:, None] >= ends[:-1]).sum(1)
    return (rows @ stack).flatten(0, 1).index_select(0, groups * len(rows) + positions)


def _export_or_halve(examples: Sequence[Example]) -> list[onnx.ModelProto | str]:
    """Failures in tracing and in translation cost no second export. Only the rare others are found by halving."""
    try:
        return _export_together(examples)
    except Exception as error:
        if len(examples) == 1:
            return [ExportFailure(f"torch.onnx.export refused it ({short_reason(error.__cause__ or error)})", error)]
    middle = len(examples) // 2
    return _export_or_halve(examples[:middle]) + _export_or_halve(examples[middle:])


def _export_together(examples: Sequence[Example]) -> list[onnx.ModelProto | str]:
    refusals: dict[int, str] = {}
    # Tracing looks at no values, so this memory is never touched.
    inputs = tuple(
        torch.empty(each.shape, dtype=getattr(torch, each.dtype), device="cpu")
        for example in examples
        for each in example.traits
    )
    program = torch.export.export(_Program(examples, refusals).eval(), inputs, strict=False)
    if len(refusals) == len(examples):
        return list(refusals.values())
    if refusals:
        # A call that failed in the trace leaves its nodes behind, and they would fail again in the next stage.
        program.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
        program.graph_module.recompile()
    exported = torch.onnx.export(program, dynamo=True, optimize=False, opset_version=OPSET, verbose=False)
    assert exported is not None
    model = exported.model_proto
    splitter = Splitter(model)
    operands, results = iter(model.graph.input), iter(model.graph.output)
    outcomes: list[onnx.ModelProto | str] = []
    for index, example in enumerate(examples):
        own = list(islice(operands, len(example.traits)))
        if index in refusals:
            outcomes.append(refusals[index])
            continue
        part = splitter.part(own, list(islice(results, len(example.results))))
        untranslated = [node.op_type for node in part.graph.node if node.domain == _UNTRANSLATED]
        outcomes.append(f"torch.onnx.export has no translation of {untranslated[0]}" if untranslated else part)
    return outcomes


def _switching_only(backend: str) -> AbstractContextManager[object]:
    """Let torch.export turn a backend off and on, and leave its precision alone.

    The real `set_flags` also reads and writes `allow_tf32`, which raises once an `fp32_precision` has been set.
    """

    def set_flags(enabled: bool) -> tuple[bool]:
        before = getattr(torch._C, f"_get_{backend}_enabled")()
        getattr(torch._C, f"_set_{backend}_enabled")(enabled)
        return (before,)

    return mock.patch.object(getattr(torch.backends, backend), "set_flags", set_flags)


@contextmanager
def _exporter_settings() -> Iterator[None]:
    translate = _core._handle_call_function_node_with_lowering

    def translate_or_keep(model: Any, node: Any, values: Any, *, graph_like: Any, **options: Any) -> None:
        # The exporter gives up at the first operator that it cannot translate. Keeping that one saves the others.
        try:
            translate(model, node, values, graph_like=graph_like, **options)
        except Exception:
            _core._handle_call_function_node(graph_like, node, values)

    token, level = exporting.set(True), logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            mock.patch.object(_core, "_handle_call_function_node_with_lowering", translate_or_keep),
            mock.patch.object(_registration.ONNXRegistry, "from_torchlib", staticmethod(_registry)),
            _switching_only("cudnn"),
            _switching_only("mkldnn"),
            warnings.catch_warnings(),
            torch.no_grad(),
            autocasting(()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
        exporting.reset(token)
