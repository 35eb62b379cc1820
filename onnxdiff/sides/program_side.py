"""A framework's inference model as a side: its translation into ONNX, once that has given the program's own outputs."""

import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.arrays import gap, real
from onnxdiff.core.capture import Capture, Remark
from onnxdiff.core.framework import Framework
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.registry import not_installed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.reference import tolerances
from onnxdiff.sides.onnx_side import OnnxSide

_LAST_LINES = 3


class ProgramSide(OnnxSide):
    def __init__(self, framework: Framework, path: Path, inputs: Inputs, *, folder: Path, device: str = "cpu") -> None:
        assert framework.program is not None
        self._framework, self._format = framework, framework.program
        self._program, self._work = self._format.files(path)[0], folder.absolute()
        self._remarks: tuple[Remark, ...] = ()
        self._ask("translate")
        super().__init__(self._work / "model.onnx", inputs, folder=folder, shown=self._program, device=device)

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
        apart = max(map(_largest_gap, native, translated)) if len(native) == len(translated) else np.inf
        if apart > tolerances.TRANSLATION:
            raise OnnxdiffError(
                f"{self._program} cannot be judged: its translation by {self._format.packages[-1]} is {apart:.2g} of "
                f"the outputs' size away from what {self._framework.title} computes. "
                "Compare the model's Python source instead."
            )
        return Remark(
            f"{self._program.name} was judged as {self._format.packages[-1]} translates it, in ONNX Runtime. "
            f"{self._framework.title}'s own kernels were checked at the outputs only, "
            f"which agree to {apart:.1g} of their size."
        )

    def _ask(self, request: str) -> None:
        for package in self._format.packages:
            if find_spec(package) is None:
                raise not_installed(package, self._framework.name)
        command = [sys.executable, "-m", self._format.script, request, str(self._program.absolute())]
        done = subprocess.run(command, cwd=self._work, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            lines = (done.stdout + done.stderr).decode(errors="replace").strip().splitlines()
            said = [line for line in lines if "ERROR" in line] or lines
            raise OnnxdiffError(
                "\n".join([f"Cannot {request} {self._program}:", *said[-_LAST_LINES:], self._format.advice])
            )


def _largest_gap(native: np.ndarray, translated: np.ndarray) -> float:
    if native.size != translated.size:
        return np.inf
    x, y = real(native).ravel(), real(translated).ravel()
    largest, scale = float(gap(x, y).max(initial=0)), float(np.abs(x[np.isfinite(x)]).max(initial=0))
    return 0.0 if not largest else largest / scale if scale else np.inf
