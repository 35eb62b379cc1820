"""What is to be run or read as one side."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxdiff.core.mode import NO_RECIPE, Mode, Recipe
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.interpreter import find_interpreter
from onnxdiff.sides.names import ModelSource, StoredSource, find_source


@dataclass(frozen=True)
class Subject:
    """A `ModelSource` goes to a worker, a `StoredSource` is read, and anything else is a live model."""

    model: Any
    device: str | None = None
    recipe: Recipe = NO_RECIPE
    """For a live model. A model file has its own."""
    python: Path | None = None

    @property
    def name(self) -> str:
        return self.model.name if isinstance(self.model, ModelSource | StoredSource) else type(self.model).__name__

    @property
    def kind(self) -> str | None:
        """That of a `StoredSource`."""
        return self.model.kind if isinstance(self.model, StoredSource) else None

    @property
    def files(self) -> list[Path]:
        """Those that no output may overwrite."""
        if isinstance(self.model, ModelSource):
            return [self.model.file] if self.model.file else []
        if not isinstance(self.model, StoredSource):
            return []
        path = self.model.path
        if self.kind == "onnx":
            from onnxdiff.storage.onnx_file import data_files

            return [path, *data_files(path)]
        if self.model.framework and self.model.framework.program:
            return list(self.model.framework.program.files(path))
        # Unlike `rglob`, this follows a link to a folder.
        return [path, *(path / name for name in glob.glob("**", root_dir=path, recursive=True))]


def subject(
    model: Any, device: object, recipe: Recipe = NO_RECIPE, python: str | os.PathLike[str] | None = None
) -> Subject:
    """A live model or a model's name, with where it is to run."""
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise OnnxdiffError(f"Unknown device {device}. Choose cpu, cuda or cuda:N, for either framework.")
    found = find_source(os.fspath(model)) if isinstance(model, str | os.PathLike) else model
    if isinstance(found, ModelSource) and recipe != NO_RECIPE:
        raise OnnxdiffError(
            f"{found.name} runs in a process of its own. Put its loss, optimizer and call_model in its file."
        )
    if python is not None and not isinstance(found, ModelSource):
        raise OnnxdiffError("Only a model file can run under another interpreter. Leave the interpreter out.")
    return Subject(found, None if device is None else str(device), recipe, find_interpreter(python) if python else None)


def mode_for(subjects: Iterable[Subject], asked: Mode) -> Mode:
    """A model that is compared with a capture runs as that one did."""
    for each in subjects:
        if each.kind == "capture":
            from onnxdiff.storage.reading import read_options  # It needs pydantic and onnx.

            made = read_options(each.model.path)
            if asked.train and not made.train:
                raise OnnxdiffError(f"{each.name} was captured in eval mode. Leave out --train, or capture with it.")
            return replace(asked, train=made.train, backward=asked.backward or made.backward)
    return asked
