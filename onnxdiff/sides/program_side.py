"""A framework's inference model as a side: its translation into ONNX, once that has given the program's own outputs."""

import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.arrays import largest_gap
from onnxdiff.core.capture import Capture, Remark
from onnxdiff.core.framework import Framework
from onnxdiff.core.graph import Graph, reachable
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.registry import not_installed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.reference import tolerances
from onnxdiff.sides.onnx_side import OnnxSide
from onnxdiff.sides.script import Script

_LAST_LINES = 3


class ProgramSide(OnnxSide):
    def __init__(
        self,
        framework: Framework,
        path: Path,
        inputs: Inputs,
        *,
        folder: Path,
        device: str = "cpu",
        script: Script | None = None,
    ) -> None:
        assert framework.program is not None
        self._framework, self._format = framework, framework.program
        self._program, self._work = self._format.files(path)[0], folder.absolute()
        self._remarks: tuple[Remark, ...] = ()
        self._ask("translate")
        super().__init__(
            self._work / "model.onnx", inputs, folder=folder, shown=self._program, device=device, script=script
        )

    def capture(self) -> Capture:
        capture = super().capture()
        if not self._remarks:
            self._remarks = (self._check_translation(capture),)
        # Without a predictor there is no session of the user's to judge.
        kind = {} if self._script else {"program": self._framework.name}
        return replace(capture, remarks=self._remarks, environment={**capture.environment, **kind})

    def _check_translation(self, capture: Capture) -> Remark:
        feed: dict[str, Any] = dict(self.feed)
        np.savez(self._work / "inputs.npz", **feed)
        self._ask("run")
        with np.load(self._work / "outputs.npz") as saved:
            native = list(saved.values())
        translated = [capture.tensors[name] for name in self._results]
        # Two runs of the program itself differ in what follows a random draw, so there only the sizes count.
        drawn = [name for call in capture.calls if call.random for name in call.outputs]
        random = reachable(Graph(capture, ()).flow, drawn)
        gaps = [
            0.0 if name in random and x.size == y.size else largest_gap(x, y)
            for name, x, y in zip(self._results, native, translated, strict=False)
        ]
        apart = max(gaps) if len(native) == len(translated) else np.inf
        if apart > tolerances.TRANSLATION:
            raise OnnxdiffError(
                f"{self._program} cannot be judged: its translation by {self._format.packages[-1]} is {apart:.2g} of "
                f"the outputs' size away from what {self._framework.title} computes. "
                "Compare the model's Python source instead."
            )
        judged = f"{self._program.name} was judged as {self._format.packages[-1]} translates it, in ONNX Runtime."
        if not random.isdisjoint(self._results):
            return Remark(
                f"{judged} It draws random numbers, so it differs from itself in each run, "
                "and the translation could not be checked.",
                hides_results=True,
            )
        return Remark(
            f"{judged} {self._framework.title}'s own kernels were checked at the outputs only, "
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
