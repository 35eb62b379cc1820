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
    private: float
    """The largest sum of the processes' private memory, in GiB. Libraries and mapped files do not count."""
    temporary: float
    """The largest size of the temporary folder, in GB."""


def measure(command: Sequence[str], folder: Path, environment: Mapping[str, str], status: int = 0) -> Cost:
    """Raises unless the command exits with this status."""
    with tempfile.TemporaryFile("w+") as log, tempfile.TemporaryDirectory() as scratch:
        start, peak, root_peak, samples, tree = time.monotonic(), 0, 0, 0, []
        private, temporary, environment = 0, 0, {**environment, "TMPDIR": scratch}
        root = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)
        while root.poll() is None:
            with suppress(psutil.Error, OSError):
                if samples % _SAMPLES_BETWEEN_LISTINGS == 0:
                    tree = [root, *root.children(recursive=True)]
                    temporary = max(temporary, sum(path.lstat().st_size for path in Path(scratch).rglob("*")))
                resident, unshared = zip(*map(_memory, tree), strict=True)
                peak, root_peak = max(peak, sum(resident)), max(root_peak, resident[0])
                private = max(private, sum(unshared))
            samples += 1
            time.sleep(_SECONDS_BETWEEN_SAMPLES)
        seconds = time.monotonic() - start
        log.seek(0)
        if root.returncode != status:
            raise RuntimeError(f"{' '.join(command)} exited with {root.returncode}:\n{log.read()[-3000:]}")
        return Cost(seconds, peak / 2**30, root_peak / 2**30, log.read(), private / 2**30, temporary / 1e9)


def _memory(process: psutil.Process) -> tuple[int, int]:
    try:
        sizes = process.memory_info()
    except psutil.Error:
        return 0, 0
    return sizes.rss, sizes.rss - sizes.shared
