"""Notice when a model's own code reads a file that the run is going to replace, as a checkpoint in `build()`."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from onnxdiff.core.files import identity, shown_path
from onnxdiff.errors import OnnxdiffError


class FileWatch:
    """Python's audit hooks stay for good, so this is for workers only."""

    def __init__(self, outputs: Iterable[Path]) -> None:
        self._outputs = {identity(path): path for path in outputs if path.is_file()}
        self._read: Path | None = None
        if self._outputs:
            sys.addaudithook(self._hear)
        if any(path.suffix == ".safetensors" for path in self._outputs.values()):
            with suppress(ImportError):
                self._hear_safetensors(import_module("safetensors"))

    def check(self) -> None:
        """Raise if an output was read. The hook cannot, since the model's code might catch that and go on."""
        if self._read:
            raise OnnxdiffError(
                f"The model reads {shown_path(self._read)}, which this run would overwrite. Choose another name."
            )

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_ACCMODE != os.O_WRONLY:
            self._opened(arguments[0])

    def _hear_safetensors(self, library: Any) -> None:
        """It opens its files in native code, which no audit hook hears."""
        original = library.safe_open

        def safe_open(filename: Any, *args: Any, **kwargs: Any) -> Any:
            self._opened(filename)
            return original(filename, *args, **kwargs)

        library.safe_open = safe_open

    def _opened(self, file: Any) -> None:
        with suppress(OSError, TypeError, ValueError):
            self._read = self._read or self._outputs.get(identity(file))
