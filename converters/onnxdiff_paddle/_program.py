"""Replay one call into a static Paddle program, the form that paddle2onnx reads."""

import json
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core, framework

from onnxdiff.capture.converter import Example
from onnxdiff_paddle._repairs import repair
from onnxdiff_paddle._static import writes_in_place


def input_name(index: int) -> str:
    return f"input_{index}"


def save_program(example: Example, path: Path) -> None:
    """Write the program that `paddle.jit.save` would, without its rewriting of source, which costs four times more."""
    # Taking the tracer away puts this thread, and no other, in static mode.
    with framework._dygraph_guard(None), paddle.utils.unique_name.guard():
        program = paddle.static.Program()
        with paddle.static.program_guard(program, paddle.static.Program()):
            operands = [
                paddle.static.data(input_name(index), list(traits.shape), traits.dtype)
                for index, traits in enumerate(example.traits)
            ]
            for index, result in enumerate(_results(example, operands)):
                # A result that is an operand, or another result, needs a value of its own.
                paddle._pir_ops.fetch(paddle.assign(result), f"output_{index}", index)
        core.serialize_pir_program(program, str(path))
    saved = json.loads(path.read_text(encoding="utf-8"))
    repair(saved)
    path.write_text(json.dumps(saved), encoding="utf-8")


def _results(example: Example, operands: list[Any]) -> list[Any]:
    if writes_in_place(example.operation.name):
        return [example.operation.run(operands, {})] * len(example.results)
    return example.outputs(operands, lambda candidate: isinstance(candidate, paddle.pir.Value))
