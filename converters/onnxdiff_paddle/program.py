"""Replay one call into a static Paddle program, the form that paddle2onnx reads."""

import json
import re
from pathlib import Path

import paddle
from paddle.base import core, framework

from onnxdiff.converter import Example
from onnxdiff_paddle.lowering import lower
from onnxdiff_paddle.repairs import repair

_OUT = re.compile(r"out(\.\d+)?")


def save_program(example: Example, path: Path) -> None:
    """Write the program that `paddle.jit.save` would, without its rewriting of source, which costs four times more."""
    # Taking the tracer away puts this thread, and no other, in static mode.
    with framework._dygraph_guard(None), paddle.utils.unique_name.guard():
        program = paddle.static.Program()
        with paddle.static.program_guard(program, paddle.static.Program()):
            operands = [
                paddle.static.data(f"input_{index}", list(traits.shape), traits.dtype)
                for index, traits in enumerate(example.traits)
            ]
            results = example.outputs(operands, lambda candidate: isinstance(candidate, paddle.pir.Value))
            # The eager call writes its results to the tensors of `out=`, in their order.
            targets = [x for x, role in zip(operands, example.operation.roles, strict=True) if _OUT.fullmatch(role)]
            for target, written in zip(targets, results, strict=False):
                results = [written if each.is_same(target) else each for each in results]
            for index, result in enumerate(results):
                # paddle2onnx names a value after its fetch, so each result needs a value that has no name yet.
                named = any(result.is_same(other) for other in (*operands, *results[:index]))
                own = paddle._C_ops.reshape(result, result.shape) if named else result
                paddle._pir_ops.fetch(own, f"output_{index}", index)
            lower(program)
        core.serialize_pir_program(program, str(path))
    saved = json.loads(path.read_text(encoding="utf-8"))
    repair(saved)
    path.write_text(json.dumps(saved), encoding="utf-8")
