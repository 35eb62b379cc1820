"""Notice when a model's own code reads a file that the run is going to replace, as a checkpoint in `build()`."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from onnxdiff.core.files import identity, shown_path
from onnxdiff.errors import OnnxdiffError

Hear = Callable[[Any, bool, bool], None]
"""Is told of a file, whether it is read, and whether it is written."""


class FileWatch:
    """Python's audit hooks stay for good, so this is for workers only."""

    def __init__(self, outputs: Iterable[Path]) -> None:
        self._outputs = {identity(path): path for path in outputs if path.is_file()}
        self._read: Path | None = None
        if self._outputs:
            hear_files(self._hear)
        if any(path.suffix == ".safetensors" for path in self._outputs.values()):
            hear_safetensors(self._hear)

    def check(self) -> None:
        """Raise if an output was read. The hook cannot, since the model's code might catch that and go on."""
        if self._read:
            raise OnnxdiffError(
                f"The model reads {shown_path(self._read)}, which this run would overwrite. Choose another name."
            )

    def _hear(self, file: Any, reads: bool, writes: bool) -> None:
        if reads:
            with suppress(OSError, TypeError, ValueError):
                self._read = self._read or self._outputs.get(identity(file))


def hear_files(hear: Hear) -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            access = arguments[2] & os.O_ACCMODE
            hear(arguments[0], access != os.O_WRONLY, access != os.O_RDONLY)
        elif event == "os.rename":
            hear(arguments[1], False, True)
        elif event == "os.remove":
            hear(arguments[0], False, True)

    sys.addaudithook(hook)


def hear_safetensors(hear: Hear) -> None:
    """It opens its files in native code, which no audit hook hears."""
    with suppress(ImportError):
        library: Any = import_module("safetensors")
        original = library.safe_open

        def safe_open(filename: Any, *args: Any, **kwargs: Any) -> Any:
            hear(filename, True, False)
            return original(filename, *args, **kwargs)

        library.safe_open = safe_open
