"""A Paddle inference model as a side: its translation into ONNX, once that has given the program's own outputs."""

import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.capture import Capture, Remark
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.registry import not_installed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.reference.bounded import gap, real
from onnxdiff.sides.onnx_side import OnnxSide

# No bound is known for a whole program. This is about ten times what rounding gives at the end of a deep network.
_FAITHFUL = 2e-5
_LAST_LINES = 3


class PaddleProgramSide(OnnxSide):
    """`path` is the `.json` or the `.pdiparams` file that `paddle.jit.save` wrote."""

    def __init__(self, path: Path, inputs: Inputs, *, folder: Path, timeout: float | None = None) -> None:
        self._program, self._work, self._timeout = path.with_suffix(".json"), folder.absolute(), timeout
        self._remarks: tuple[Remark, ...] = ()
        self._ask("translate")
        super().__init__(self._work / "model.onnx", inputs, folder=folder, shown=self._program)

    def capture(self) -> Capture:
        capture = super().capture()
        if not self._remarks:
            self._remarks = (self._check_translation(capture),)
        return replace(capture, remarks=self._remarks)

    def _check_translation(self, capture: Capture) -> Remark:
        feed: dict[str, Any] = {name: capture.tensors[name] for name in capture.inputs.values()}
        np.savez(self._work / "inputs.npz", **feed)
        self._ask("run")
        with np.load(self._work / "outputs.npz") as saved:
            native = list(saved.values())
        translated = [capture.tensors[name] for name in capture.outputs.values()]
        apart = max(map(_relative_gap, native, translated)) if len(native) == len(translated) else np.inf
        if apart > _FAITHFUL:
            raise OnnxdiffError(
                f"{self._program} cannot be judged: its translation by paddle2onnx is {apart:.2g} of the outputs' size "
                "away from what Paddle computes. Compare the model's Python source instead."
            )
        return Remark(
            f"{self._program.name} was judged as paddle2onnx translates it, in ONNX Runtime. Paddle's own kernels were "
            f"checked at the outputs only, which agree to {apart:.1g} of their size."
        )

    def _ask(self, request: str) -> None:
        for package in ("paddle", "paddle2onnx"):
            if find_spec(package) is None:
                raise not_installed(package, "paddle")
        command = [sys.executable, "-m", "onnxdiff_paddle.inference", request, str(self._program.absolute())]
        try:
            done = subprocess.run(
                command, cwd=self._work, stdin=subprocess.DEVNULL, capture_output=True, timeout=self._timeout
            )
        except subprocess.TimeoutExpired:
            raise OnnxdiffError(f"Paddle took too long over {self._program}. Raise --timeout.") from None
        if done.returncode:
            lines = (done.stdout + done.stderr).decode(errors="replace").strip().splitlines()
            said = [line for line in lines if "ERROR" in line] or lines
            advice = "Name the .json file that paddle.jit.save wrote, or compare the model's Python source."
            raise OnnxdiffError("\n".join([f"Cannot {request} {self._program}:", *said[-_LAST_LINES:], advice]))


def _relative_gap(native: np.ndarray, translated: np.ndarray) -> float:
    if native.size != translated.size:
        return np.inf
    x, y = real(native).ravel(), real(translated).ravel()
    largest, scale = float(gap(x, y).max(initial=0)), float(np.abs(x[np.isfinite(x)]).max(initial=0))
    return 0.0 if not largest else largest / scale if scale else np.inf
