"""Record a training script that was not changed.

Every Python process of the command imports a `sitecustomize` module of ours when it starts, and so do a launcher's
ranks. That module waits for a framework, and then for the first call of a model that an optimizer trains.
"""

import atexit
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.import_hook import after_import

if TYPE_CHECKING:  # Most processes of a command train nothing, and need no heavy library.
    from onnxdiff.core.converter import Converter, Model

_FAILURE = "failure.txt"
_WATCHING = ExitStack()


def record_command(command: Sequence[str], folder: Path, model: str | None, options: Mapping[str, Any]) -> int:
    """Run the command, and give its exit status. `options` are those of `record`."""
    from onnxdiff.core.registry import converter_names
    from onnxdiff.core.scratch import scratch_folder
    from onnxdiff.storage.ranks import check_recorded
    from onnxdiff.storage.steps import check_series_destination, ranks_in, steps_in

    check_series_destination(folder)
    with scratch_folder() as startup:
        arguments = str(startup), converter_names(), str(folder.absolute()), model, dict(options)
        (startup / "sitecustomize.py").write_text(f"from {__name__} import watch\n\nwatch(*{arguments!a})\n")
        path = os.pathsep.join(filter(None, [str(startup), os.environ.get("PYTHONPATH")]))
        try:
            process = subprocess.Popen(command, env={**os.environ, "PYTHONPATH": path})
        except OSError as error:
            raise OnnxdiffError(f"Cannot run {command[0]}: {error.strerror}.") from error
        try:
            status = process.wait()
        except KeyboardInterrupt:
            # The terminal has interrupted the script too, and it may be saving a checkpoint. A second Ctrl-C ends it.
            try:
                process.wait()
            finally:
                process.terminate()
                process.wait()
            raise
        if status:
            return status if status > 0 else 128 - status
        if (startup / _FAILURE).exists():
            raise OnnxdiffError((startup / _FAILURE).read_text())
    if not (steps_in(folder) or ranks_in(folder)):
        wanted = f"of the class {model}" if model else "that an optimizer trains"
        raise OnnxdiffError(
            f"Nothing was recorded: the command called no model {wanted}, or --skip left out all its calls. Name the "
            "model's class with --model, and check that the command's Python has onnxdiff."
        )
    check_recorded(folder)
    return 0


def watch(startup: str, frameworks: Sequence[str], folder: str, model: str | None, options: Mapping[str, Any]) -> None:
    """What each of the command's processes runs first."""
    search = _Search(Path(startup), folder, model, options)
    _WATCHING.enter_context(after_import(frameworks, search.begin))
    sys.path[:] = [each for each in sys.path if each != startup]
    # Ours hides any other module of this name.
    if (hidden := PathFinder.find_spec("sitecustomize")) and hidden.loader:
        hidden.loader.exec_module(module_from_spec(hidden))


class _Search:
    def __init__(self, startup: Path, folder: str, model: str | None, options: Mapping[str, Any]) -> None:
        self._startup, self._folder, self._wanted, self._options = startup, folder, model, options
        self._patches, self._recording = ExitStack(), ExitStack()
        self._depth = 0

    def begin(self, framework: str) -> None:
        from onnxdiff.core.registry import load_converter

        converter = load_converter(framework)
        if (base := converter.layer_class) is None:
            return
        own = vars(base)["__call__"]

        def call(layer: "Model", /, *args: Any, **kwargs: Any) -> Any:
            if self._is_wanted(converter, layer):
                # A `__call__` of the user's own has run by now, and must not run twice.
                again = type(layer).__call__.__module__.partition(".")[0] in (framework, "onnxdiff")
                self._record(layer)
                return layer(*args, **kwargs) if again else own(layer, *args, **kwargs)
            self._depth += 1
            try:
                return own(layer, *args, **kwargs)
            finally:
                self._depth -= 1

        self._patches.callback(setattr, base, "__call__", own)
        base.__call__ = call  # type: ignore[method-assign]

    def _is_wanted(self, converter: "Converter", layer: "Model") -> bool:
        if not converter.gradients_on():
            return False
        if self._wanted:
            return any(kind.__name__ == self._wanted for kind in type(layer).__mro__)
        held = set() if self._depth else set(map(id, converter.parameters(layer).values()))
        return bool(held) and not held.isdisjoint(map(id, converter.optimized()))

    def _record(self, model: "Model") -> None:
        from multiprocessing.util import Finalize

        from onnxdiff.commands.record import record

        self._patches.close()
        # Processes that start from now on, such as an exporter, are no ranks.
        paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        os.environ["PYTHONPATH"] = os.pathsep.join(each for each in paths if each != str(self._startup))
        self._recording.enter_context(record(model, self._folder, **self._options))
        print(f"onnxdiff: recording {type(model).__name__} into {self._folder}", file=sys.stderr)
        atexit.register(self._finish)
        Finalize(None, self._finish, exitpriority=0)  # A forked process ends without `atexit`.

    def _finish(self) -> None:
        error = getattr(sys, "last_value", None)
        try:
            self._recording.__exit__(error and type(error), error, None)
        except OnnxdiffError as failure:
            (self._startup / _FAILURE).write_text(str(failure))
