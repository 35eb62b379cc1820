"""Notice when a model's own code reads a file that the run is going to replace, as a checkpoint in `build()`."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import wraps
from pathlib import Path
from typing import Any

from onnxdiff.core.files import identity, shown_path
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.import_hook import after_import

Hear = Callable[[Any, bool, bool], None]
"""Is told of a file, whether it is read, and whether it is written."""
_NATIVE_READERS = {"safetensors": ("safe_open", "filename"), "torch.jit": ("load", "f")}
"""Functions, with their first parameter, that open a file in native code, which no audit hook hears."""
_LISTENERS: list[Hear] = []
_HOOKS = ExitStack()


class FileWatch:
    """Python's audit hooks stay for good, so this is for workers only."""

    def __init__(self, outputs: Iterable[Path]) -> None:
        self._outputs = {identity(path): path for path in outputs if path.is_file()}
        self._read: Path | None = None
        if self._outputs:
            hear_files(self._hear)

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
    if not _LISTENERS:
        sys.addaudithook(_audit)
        for module in _NATIVE_READERS.keys() & sys.modules.keys():
            _wrap_native_reader(module)
        _HOOKS.enter_context(after_import(_NATIVE_READERS, _wrap_native_reader))
    _LISTENERS.append(hear)


def _tell(file: Any, reads: bool, writes: bool) -> None:
    for hear in _LISTENERS:
        hear(file, reads, writes)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        access = arguments[2] & os.O_ACCMODE
        _tell(arguments[0], access != os.O_WRONLY, access != os.O_RDONLY)
    elif event == "os.rename":
        _tell(arguments[1], False, True)
    elif event == "os.remove":
        _tell(arguments[0], False, True)


def _wrap_native_reader(module: str) -> None:
    name, keyword = _NATIVE_READERS[module]
    original = getattr(sys.modules[module], name)

    @wraps(original, updated=())
    def read(*args: Any, **kwargs: Any) -> Any:
        _tell(args[0] if args else kwargs.get(keyword), True, False)
        return original(*args, **kwargs)

    setattr(sys.modules[module], name, read)
