"""The worker's own end: `main` answers requests on its standard streams."""

import gc
import os
import queue
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import numpy as np

from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Arguments, Call, Capture
from onnxdiff.core.converter import Served
from onnxdiff.core.files import shown_path
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import EVAL_ONLY, Mode
from onnxdiff.core.numpy_types import own_scalar_types
from onnxdiff.core.processes import OBJECTS_BETWEEN_COLLECTIONS, cap_memory, default_memory
from onnxdiff.core.registry import converter_names
from onnxdiff.core.trial import Trial, TrialRun
from onnxdiff.errors import DeviceLost, NotEvaluable, OnnxdiffError, OutOfSpace
from onnxdiff.recording.failures import cause_of
from onnxdiff.recording.spilling import SpilledWeights
from onnxdiff.sides.activity import DEVICE_LOST, NO_CALL, ActivityLog
from onnxdiff.sides.channel import Packet, receive, send, unpack
from onnxdiff.sides.file_notes import NoteTaker
from onnxdiff.sides.file_watch import FileWatch
from onnxdiff.sides.head_start import Changes, HeadStart, changes_from
from onnxdiff.sides.import_hook import before_import
from onnxdiff.sides.loading import load_with_recipe
from onnxdiff.sides.local import LocalSide
from onnxdiff.sides.names import ModelSource, StoredSource
from onnxdiff.sides.script import Script
from onnxdiff.sides.variant import Variant

if TYPE_CHECKING:
    from onnxdiff.sides.onnx_side import OnnxSide


class Server:
    """Each public method is a request. `load` comes first."""

    _side: "LocalSide | OnnxSide"
    _calls: Sequence[Call]

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._log = ActivityLog(folder)
        self._held = ExitStack()
        self._watch = FileWatch(())
        self._spilled: SpilledWeights | None = None

    def take_notes(self, ours: Sequence[Path], since: int, framework: tuple[str, Changes] | None) -> None:
        """For `--watch`, even before `load`. With a framework, this worker gets a head start."""
        notes, environment = NoteTaker(self._folder, ours, since), dict(os.environ)
        if framework:
            with _uncollected():
                HeadStart(*framework)
        before_import(converter_names(), lambda name: notes.note("imports", name, changes_from(environment)))

    def load(
        self,
        source: ModelSource | StoredSource,
        search_path: Sequence[str],
        inputs: Inputs,
        device: str | None,
        mode: Mode = EVAL_ONLY,
        memory: float | None = None,
        outputs: Sequence[Path] = (),
    ) -> bool:
        """Gives whether the side is live."""
        sys.path += [entry for entry in search_path if entry not in sys.path]
        self._watch = FileWatch(outputs)
        with self._log.doing("loading the model"), _uncollected():
            if isinstance(source, StoredSource):
                cap_memory(memory or default_memory())
                return self._load_exported(source.path, inputs, device)
            converter, model, recipe = load_with_recipe(
                source, device, self._held, self._log.catch_crashes, self._folder
            )
            self._log.catch_crashes()
            self._held.enter_context(own_scalar_types())
            if isinstance(converter, Served):
                return self._load_exported(converter.path, inputs, device, Script(converter, recipe.call_model))
            self._side = LocalSide(
                converter, model, inputs, device=device, folder=self._folder, mode=mode, recipe=recipe
            )
            self._held.enter_context(self._side.running())
            return True

    def _load_exported(self, path: Path, inputs: Inputs, device: str | None, script: Script | None = None) -> bool:
        from onnxdiff.sides.file_sides import exported_side  # A model file need not wait for pydantic.

        self._side = exported_side(path, inputs, self._folder, device or "cpu", script)
        return self._side.live

    def trace(self, briefly: bool = False) -> Capture:
        with self._log.doing("running the model"):
            return self._kept(self._side.trace(briefly))

    def trace_variant(self, variant: Variant) -> Capture:
        with self._log.doing("running the model"):
            return self._kept(self._side.trace_variant(variant))

    def capture(self) -> Capture:
        with self._log.doing("running the model"):
            return self._kept(self._side.capture())

    def audit(self, fatal: Collection[int]) -> tuple[Audit, ...]:
        """Audit without replaying the calls in `fatal`, which have brought a worker down before."""

        def replay(
            call: int, inputs: Sequence[np.ndarray], overrides: Arguments | None = None, *, contiguous: bool = False
        ) -> tuple[np.ndarray, ...]:
            if call in fatal:
                raise NotEvaluable("replaying this call brings the worker down")
            return self.replay(call, inputs, overrides, contiguous)

        with self._log.doing("auditing the calls"):
            return self._side.audit(replay)

    def replay(
        self, call: int, inputs: Sequence[np.ndarray], overrides: Arguments | None, contiguous: bool
    ) -> tuple[np.ndarray, ...]:
        place = self._calls[call].place
        where = f" at {shown_path(place.file)}:{place.line}" if place.file else ""
        with self._log.doing(f"replaying {place.op}{where}", call), _replaced_after_device_error():
            return self._side.replay(call, inputs, overrides, contiguous=contiguous)

    def perform(self, job: Callable[[LocalSide], Any], doing: str) -> Any:
        with self._log.doing(doing, NO_CALL), _replaced_after_device_error():
            return self._side.perform(job, doing)

    def run(self, job: Callable[[Any], Any], doing: str) -> Any:
        """As `perform`, for a job that needs no model. It gets None if none was loaded."""
        with self._log.doing(doing):
            return job(getattr(self, "_side", None))

    def with_file(self, job: Callable[["OnnxSide"], Any], doing: str) -> Any:
        with self._log.doing(doing, NO_CALL):
            return self._side.with_file(job, doing)

    def run_first(self, trials: Sequence[Trial]) -> tuple[int, TrialRun]:
        with self._log.doing("running the model on other inputs", NO_CALL), _replaced_after_device_error():
            return self._side.run_first(trials)

    def use_trial(self, trial: Trial | None) -> None:
        self._side.use_trial(trial)

    def use_inputs(self, inputs: Inputs) -> None:
        self._side.use_inputs(inputs)

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        with self._log.doing("loading weights"):
            self._side.load_weights(weights)

    def load_rows(self, name: str, start: int, rows: np.ndarray) -> None:
        with self._log.doing("loading weights"):
            cast(LocalSide, self._side).load_rows(name, start, rows)

    def compute(self, name: str, function: Callable[[np.ndarray], Any]) -> Any:
        """Apply a function to a weight that the last capture left in place."""
        with self._log.doing("reading the weights"):
            return function(cast(LocalSide, self._side).recording.tensors[name])

    def spill(self) -> None:
        side = cast(LocalSide, self._side)
        with self._log.doing("moving the weights to a file"):
            self._spilled = SpilledWeights(side.converter, side.model, self._folder / "weights")

    def save_weights(self, path: Path) -> None:
        with self._log.doing("saving the weights"):
            self._side.save_weights(path)

    def __call__(self, request: str, *arguments: Any) -> Any:
        try:
            answer = getattr(self, request)(*arguments)
            self._watch.check()
            return answer
        finally:
            if self._spilled:
                self._spilled.release()

    def _kept(self, capture: Capture) -> Capture:
        self._calls = (*capture.calls, capture.failure.call) if capture.failure else capture.calls
        return capture


@contextmanager
def _replaced_after_device_error() -> Iterator[None]:
    """Only a new process can use the device again. The parent starts one, as it does after a crash."""
    try:
        yield
    except DeviceLost as error:
        print(error.cause, file=sys.stderr, flush=True)
        os._exit(DEVICE_LOST)


@contextmanager
def _uncollected() -> Iterator[None]:
    """A framework's import makes a million objects that stay. Looking among them for garbage takes a third of it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()


def main() -> None:
    folder, (requests, replies) = Path(sys.argv[1]), _take_standard_streams()
    packets: queue.SimpleQueue[Packet] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, packets, folder)).start()
    # The listener outlives this loop, so closing the pipe is what tells the parent that no answer will come.
    with replies:
        server = Server(folder)
        while True:
            try:
                send(replies, _answer(server, packets.get()), folder / "replies")
            except OutOfSpace as error:
                send(replies, ("refused", str(error)), folder / "replies")


def _answer(server: Server, packet: Packet) -> tuple[str, Any]:
    try:
        request, arguments = unpack(packet)
        return "done", server(request, *arguments)
    except NotEvaluable as error:
        return "not evaluable", str(error)
    except OnnxdiffError as error:
        traceback.print_exc()
        return "refused", str(error)
    except MemoryError:
        advice = "Use a smaller batch. For an exported file, check the file or raise --max-memory."
        return "refused", f"The worker ran out of memory. {advice}"
    except OSError as error:
        traceback.print_exc()
        return "refused", f"{cause_of(error)}\nCheck the free space in the temporary folder, which TMPDIR chooses."
    except BaseException as error:
        return "failed", (cause_of(error), traceback.format_exc())


def _take_standard_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Keep the pipes for messages. The model then reads nothing, and what it prints goes to the log."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # A forked child that kept the pipes open would hide the worker's death from the parent.
    os.register_at_fork(after_in_child=lambda: [os.dup2(0, pipe.fileno()) for pipe in (requests, replies)])
    return requests, replies


def _listen(requests: IO[bytes], packets: "queue.SimpleQueue[Packet]", folder: Path) -> None:
    """Pass requests on. The pipe closes only if the parent was killed, and then the cleaning up is left to us."""
    while (packet := receive(requests)) is not None:
        packets.put(packet)
    with suppress(OSError):
        # Under a new name the folder gets no more files from the request that may still be running.
        shutil.rmtree(folder.rename(f"{folder}-ended"), ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)
