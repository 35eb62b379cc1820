"""A suite's runs as pytest items. Each is the command itself, started in the suite's folder."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from onnxdiff.cli.status import EXIT_STATUS
from onnxdiff.core.processes import command_for
from onnxdiff.errors import OnnxdiffError
from onnxdiff.testing import _FAILURES
from onnxdiff.testing.suite import SuiteEntry, read_suite


class SuiteFile(pytest.File):
    def collect(self) -> Iterator["SuiteItem"]:
        try:
            runs = read_suite(self.path)
        except OnnxdiffError as error:
            raise self.CollectError(str(error)) from None
        return (SuiteItem.from_parent(self, name=run.name, run=run) for run in runs)


class SuiteItem(pytest.Item):
    def __init__(self, *, run: SuiteEntry, **node: Any) -> None:
        super().__init__(**node)
        self._run = run

    def runtest(self) -> None:
        arguments = self._run.arguments(update_reference=self.config.getoption("onnxdiff_update_references"))
        done = subprocess.run(
            [*command_for("onnxdiff.cli"), *arguments],
            cwd=self.path.parent,
            env=self._environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        output = (done.stdout + done.stderr).strip()
        if done.returncode == EXIT_STATUS["match"]:
            self.add_report_section("call", "onnxdiff", output)
            return
        headlines = {EXIT_STATUS[verdict]: words for verdict, words in _FAILURES.items() if done.stdout}
        headline = headlines.get(done.returncode, f"onnxdiff stopped with status {done.returncode}.")
        again = f"To repeat it: cd {shlex.quote(str(self.path.parent))} && {shlex.join(['onnxdiff', *arguments])}"
        pytest.fail(f"{headline}\n\n{output}\n\n{again}", pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

    def _environment(self) -> dict[str, str]:
        """A model can import what the project's other tests can."""
        folders = [*map(str, self.config.getini("pythonpath")), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        search = os.pathsep.join(os.path.abspath(folder) for folder in folders if folder)
        return {**os.environ, "PYTHONPATH": search, "PYTHONIOENCODING": "utf-8"}
