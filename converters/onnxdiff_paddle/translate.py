"""A script that turns the programs `N.json` of a folder into `N.onnx`, in a process that paddle2onnx may abort.

Before it starts on a program it opens `N.log` for all output. So a program with a log and no model is the one that
failed, and the log says why. It imports neither Paddle nor onnxdiff: loading the two libraries is four times faster.
"""

import ctypes
import os
import signal
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

STOPPED = "stopped"
"""A file of this name says that a translation was ended from outside."""
_SECONDS_PER_PROGRAM = 60


def untried(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.json") if not path.with_suffix(".log").exists())


def _load_exporter(paddle_library: str, exporter_folder: str) -> Any:
    try:
        ctypes.CDLL(paddle_library)
    except OSError:  # Some builds find their own libraries only after Paddle's Python code has run.
        __import__("paddle")
    spec = PathFinder.find_spec("paddle2onnx_cpp2py_export", [exporter_folder])
    assert spec is not None, f"{exporter_folder} holds no exporter for this Python"
    return module_from_spec(spec)


def _translate(exporter: Any, program: Path, opset: int) -> None:
    with program.with_suffix(".log").open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    upgrade_opset = verbose = optimize = to_float16 = False
    check = experimental_ops = True
    try:
        model = exporter.export(
            *(str(program), "", opset, upgrade_opset, verbose, check, experimental_ops, optimize),
            *({}, "onnxruntime", "", "", to_float16),
        )
    except Exception as error:
        print(f"[ERROR] {error}", flush=True)
    else:
        program.with_suffix(".onnx").write_bytes(model)


def main(folder: Path, opset: int, paddle_library: str, exporter_folder: str) -> None:
    exporter = _load_exporter(paddle_library, exporter_folder)
    if sys.platform == "win32":
        for program in untried(folder):
            _translate(exporter, program, opset)
        return

    import resource  # Windows has none.

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # No thread has started here, so forking is safe, and an abort costs a fork and not another load.
    while programs := untried(folder):
        if not os.fork():
            for program in programs:
                signal.alarm(_SECONDS_PER_PROGRAM)
                _translate(exporter, program, opset)
            os._exit(0)
        if os.waitstatus_to_exitcode(os.wait()[1]) in (-signal.SIGALRM, -signal.SIGKILL):
            (folder / STOPPED).touch()
        if untried(folder) == programs:
            break
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
