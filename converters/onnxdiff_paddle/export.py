"""Export recorded calls through paddle2onnx, each as a model of its own."""

import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import onnx
from paddle.base import libpaddle

from onnxdiff.converter import OPSET, Example, ExportFailure, OnnxdiffError, short_reason
from onnxdiff_paddle import translate
from onnxdiff_paddle.autocast import Amp
from onnxdiff_paddle.program import save_program
from onnxdiff_paddle.state import random_state, set_random_state


def export(examples: Sequence[Example]) -> list[onnx.ModelProto | str]:
    with tempfile.TemporaryDirectory(prefix="onnxdiff-paddle-") as name:
        folder = Path(name)
        programs = [folder / f"{index}.json" for index in range(len(examples))]
        with _undisturbed(), Amp().applied():
            refusals = [_save(example, program) for example, program in zip(examples, programs, strict=True)]
        _translate_all(folder)
        return [refusal or _collect(program) for program, refusal in zip(programs, refusals, strict=True)]


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Building a program can draw seeds, and warns from Python and from C++, which writes to the descriptor."""
    state, terminal = random_state(), os.dup(2)
    try:
        with warnings.catch_warnings(), open(os.devnull, "wb") as nowhere:
            warnings.simplefilter("ignore")
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)
        set_random_state(state)


def _save(example: Example, program: Path) -> str | None:
    if any(traits.dtype.startswith("complex") for traits in (*example.traits, *example.results)):
        return "ONNX Runtime has no complex numbers"
    try:
        save_program(example, program)
    except Exception as error:
        program.unlink(missing_ok=True)
        return ExportFailure(f"Paddle cannot write it as a static program ({short_reason(error)})", error)
    return None


def _translate_all(folder: Path) -> None:
    exporter = find_spec("paddle2onnx")
    if exporter is None or exporter.origin is None:
        raise OnnxdiffError("A Paddle model needs paddle2onnx, which is not installed. Run: pip install paddle2onnx")
    command = [sys.executable, translate.__file__, str(folder), str(OPSET)]
    command += [libpaddle.__file__, str(Path(exporter.origin).parent)]
    # One thread, so that the maths libraries start no pool before the script forks.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    while waiting := translate.untried(folder):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, cwd=folder)
        if translate.untried(folder) == waiting:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise OnnxdiffError(f"paddle2onnx does not start: {cause}. Install a version that suits this Paddle.")


def _collect(program: Path) -> onnx.ModelProto | str:
    model = program.with_suffix(".onnx")
    if model.exists() and model.stat().st_size:
        return onnx.load_from_string(model.read_bytes())
    log = program.with_suffix(".log").read_text(errors="replace")
    if "unsupported operators" in log:
        return "paddle2onnx does not know this operator"
    complaint = re.search(r"\[ERROR\](?:\s*\[.*?\])*\s*(.{1,200})", log)
    if complaint:
        return ExportFailure(f"paddle2onnx refuses it: {complaint[1].strip()}")
    if (program.parent / translate.STOPPED).exists():
        return ExportFailure("paddle2onnx was stopped, for time or for memory", TimeoutError())
    return ExportFailure("paddle2onnx crashes on it")
