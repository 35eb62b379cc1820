"""`--each-input`: one run for each of several input files, on models that are loaded once."""

import glob
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from onnxdiff.core.files import shown_path
from onnxdiff.core.inputs import Inputs, plain
from onnxdiff.errors import OnnxdiffError

if TYPE_CHECKING:
    from onnxdiff.core.report import Report
    from onnxdiff.sides.side import Side

Samples = Mapping[str, Inputs]
"""Whole sets of arguments, by the name of their file."""

_SUFFIXES = (".npy", ".npz", ".safetensors")


def sample_files(options: Sequence[str]) -> list[Path]:
    """Each option is a file, a folder of files or a pattern."""
    files: list[Path] = []
    for option in options:
        path = Path(option).expanduser()
        if path.is_dir():
            found = sorted(each for each in path.iterdir() if each.suffix in _SUFFIXES and each.name[0] != ".")
        else:
            found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not found:
            raise OnnxdiffError(f"--each-input {option} names no input file. Check it and the working directory.")
        files += found
    return list(dict.fromkeys(files))


def read_samples(files: Sequence[Path], read: Callable[[Path], Inputs]) -> Samples:
    return {shown_path(file): plain(read(file)) for file in files}


def on_each(samples: Samples, sides: Sequence["Side"], run: Callable[[], "Report"]) -> "Report":
    """The one report of `run` on every sample. With no samples, on the inputs that the sides were opened with."""
    if not samples:
        return run()
    from onnxdiff.commands.joining import joined

    reports = {}
    for name, inputs in samples.items():
        try:
            for side in sides:
                side.use_inputs(inputs)
            reports[name] = run()
        except OnnxdiffError as error:
            raise OnnxdiffError(f"{name}: {error}") from error
    return joined(reports, "input")
