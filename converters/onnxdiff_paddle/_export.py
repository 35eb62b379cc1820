"""Export recorded calls through paddle2onnx, each as a model of its own."""

import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import onnx
from paddle.base import libpaddle

from onnxdiff.capture.converter import Example
from onnxdiff.errors import OnnxdiffError
from onnxdiff.reference.fragment import OPSET
from onnxdiff_paddle import _translate
from onnxdiff_paddle._fragment import tidy
from onnxdiff_paddle._program import save_program
from onnxdiff_paddle._state import random_state, set_random_state


def export(examples: Sequence[Example]) -> list[onnx.ModelProto | str]:
    with tempfile.TemporaryDirectory(prefix="onnxdiff-paddle-") as name:
        folder = Path(name)
        programs = [folder / f"{index}.json" for index in range(len(examples))]
        refusals = [_save(example, program) for example, program in zip(examples, programs, strict=True)]
        _translate_all(folder)
        return [
            refusal or _collect(example, program)
            for example, program, refusal in zip(examples, programs, refusals, strict=True)
        ]


def _save(example: Example, program: Path) -> str | None:
    state = random_state()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            save_program(example, program)
    except Exception as error:
        program.unlink(missing_ok=True)
        return f"Paddle cannot write it as a static program: {_first_line(str(error)) or type(error).__name__}"
    finally:
        set_random_state(state)
    return None


def _translate_all(folder: Path) -> None:
    exporter = find_spec("paddle2onnx")
    if exporter is None or exporter.origin is None:
        raise OnnxdiffError("A Paddle model needs paddle2onnx, which is not installed. Run: pip install paddle2onnx")
    command = [sys.executable, _translate.__file__, str(folder), str(OPSET)]
    command += [libpaddle.__file__, str(Path(exporter.origin).parent)]
    # One thread, so that the maths libraries start no pool before the script forks.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    while waiting := _translate.untried(folder):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, cwd=folder)
        if _translate.untried(folder) == waiting:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise OnnxdiffError(f"paddle2onnx does not start: {cause}. Install a version that suits this Paddle.")


def _collect(example: Example, program: Path) -> onnx.ModelProto | str:
    model = program.with_suffix(".onnx")
    if model.exists() and model.stat().st_size:
        return tidy(onnx.load_from_string(model.read_bytes()), example)
    log = program.with_suffix(".log").read_text(errors="replace")
    complaints = [line for line in log.splitlines() if line.strip() and not re.search("Start parsing|Use opset", line)]
    cause = re.sub(r"\[(ERROR|Paddle2ONNX)\]\s*|\x1b\[[\d;]*m", "", " ".join(complaints[:2]))
    return f"paddle2onnx refuses it: {_first_line(cause)}" if cause else "paddle2onnx crashes on it"


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:200]
