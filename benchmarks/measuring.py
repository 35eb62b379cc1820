"""The time and the peak memory of a command's whole process tree."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ONNXDIFF = str(Path(sys.executable).with_name("onnxdiff"))
_SECONDS_BETWEEN_SAMPLES = 0.05
_SAMPLES_BETWEEN_LISTINGS = 5


@dataclass(frozen=True)
class Cost:
    seconds: float
    gibibytes: float
    """The largest sum of the processes' resident sizes. Shared libraries and mapped files count in each process."""
    of_root: float
    """The same for the command's own process."""
    output: str


def measure(command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> Cost:
    """Raises unless the command exits with 0."""
    with tempfile.TemporaryFile("w+") as log:
        start, peak, root_peak, samples, tree = time.monotonic(), 0, 0, 0, []
        root = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)
        while root.poll() is None:
            with suppress(psutil.Error):
                if samples % _SAMPLES_BETWEEN_LISTINGS == 0:
                    tree = [root, *root.children(recursive=True)]
                peak, root_peak = max(peak, sum(map(_resident, tree))), max(root_peak, _resident(root))
            samples += 1
            time.sleep(_SECONDS_BETWEEN_SAMPLES)
        seconds = time.monotonic() - start
        log.seek(0)
        if root.returncode:
            raise RuntimeError(f"{' '.join(command)} exited with {root.returncode}:\n{log.read()[-3000:]}")
        return Cost(seconds, peak / 2**30, root_peak / 2**30, log.read())


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0
