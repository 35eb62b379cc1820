"""A script for the programs that `paddle.jit.save` writes, in a process that Paddle or paddle2onnx may abort.

`translate PROGRAM` writes `model.onnx`. `run PROGRAM` reads `inputs.npz` and writes `outputs.npz`. All three files are
in the working directory.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import paddle

from onnxdiff.converter import OPSET
from onnxdiff_paddle.repairs import repair


def translate(program: Path) -> None:
    import paddle2onnx

    if program.suffix == ".pdmodel":
        program = _upgraded(program)
    saved = json.loads(program.read_text(encoding="utf-8"))
    repair(saved)
    Path("model.json").write_text(json.dumps(saved), encoding="utf-8")
    weights = program.with_suffix(".pdiparams")
    upgrade_opset = verbose = optimize = to_float16 = False
    check = experimental_ops = True
    model = paddle2onnx.paddle2onnx_cpp2py_export.export(
        *("model.json", str(weights) if weights.exists() else "", OPSET, upgrade_opset, verbose, check),
        *(experimental_ops, optimize, {}, "onnxruntime", "", "", to_float16),
    )
    if not model:
        sys.exit("paddle2onnx gives no model for it.")
    Path("model.onnx").write_bytes(model)


def _upgraded(program: Path) -> Path:
    """A program of Paddle 2, saved again in today's format as paddle2onnx does it."""
    from paddle2onnx import convert

    paddle.enable_static()
    with paddle.pir_utils.OldIrGuard():
        executor = paddle.static.Executor(paddle.CPUPlace())
        old, *_ = paddle.static.load_inference_model(str(program.with_suffix("")), executor)
    new = paddle.pir.translate_to_pir(old.desc)
    convert.load_parameter(new)
    convert.save_program(new, str(Path("upgraded").absolute()))
    return Path("upgraded.json")


def run(program: Path) -> None:
    """Through the executor, since `paddle.jit.load` would also unpickle the `.info` file beside the program."""
    paddle.enable_static()
    old = paddle.pir_utils.OldIrGuard() if program.suffix == ".pdmodel" else nullcontext()
    with old, np.load("inputs.npz") as inputs:
        executor = paddle.static.Executor(paddle.CPUPlace())
        loaded, _, fetched = paddle.static.load_inference_model(str(program.with_suffix("")), executor)
        np.savez("outputs.npz", *executor.run(loaded, feed=dict(inputs), fetch_list=fetched))


if __name__ == "__main__":
    {"translate": translate, "run": run}[sys.argv[1]](Path(sys.argv[2]))
