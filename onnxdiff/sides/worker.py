"""A side whose model lives in a process of its own, which may crash without taking the run down."""

import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from onnxdiff.core.audit import Audit
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import EVAL_ONLY, Mode
from onnxdiff.core.trial import Trial, TrialRun
from onnxdiff.core.views import digest, view_of
from onnxdiff.errors import Crashed, NotEvaluable, OnnxdiffError
from onnxdiff.recording.store import StoredTensors
from onnxdiff.sides.activity import NO_CALL, STARTING
from onnxdiff.sides.names import ModelSource, StoredSource
from onnxdiff.sides.process import WorkerDied, WorkerProcess
from onnxdiff.sides.side import Side

if TYPE_CHECKING:  # importing onnx can wait until the workers are on their way
    from onnxdiff.core.capture import Arguments, Capture
    from onnxdiff.core.program import BackwardPass, Gradients
    from onnxdiff.sides.variant import Variant

T = TypeVar("T")

_LEAST_PATIENCE = 60.0
_PATIENCE = 10  # times the time of a capture
_BATCH_BYTES = 16 << 20
_DIVERGED = "the worker died, and in a new one the model made other calls"


class WorkerSide(Side):
    """The worker starts and loads its model at once. One that dies in a replay is replaced at the next request."""

    has_process = True

    def __init__(
        self,
        source: ModelSource | StoredSource,
        inputs: Inputs,
        *,
        device: str | None,
        folder: Path,
        timeout: float | None = None,
        memory: float | None = None,
        verbose: bool = False,
        mode: Mode = EVAL_ONLY,
        python: Path | None = None,
        outputs: Sequence[Path] = (),
        after: Callable[[], object] | None = None,
        start: Callable[..., WorkerProcess] = WorkerProcess,
    ) -> None:
        """With `after`, the model is loaded only at the first request, and that function is called first."""
        self.live = isinstance(source, ModelSource)
        self._python = python
        # Our own search path would bring this environment's frameworks into another one.
        self._load = (source, [] if python else list(sys.path), inputs, device, mode, memory, outputs)
        self._start = lambda: start(folder, timeout=timeout, verbose=verbose, python=python)
        self._lock = threading.RLock()
        self._stopped = False
        self._patience = _LEAST_PATIENCE
        """Seconds after which a trial counts as hanging."""
        self._dead = False
        self._diverged = False
        self._capture: Capture | None = None
        self._setup: list[tuple[Callable[[Any], Any], str]] = []
        """The jobs before the first capture, such as loading a checkpoint."""
        self._loaded_before: list[Mapping[str, np.ndarray]] = []
        self._loaded_since: list[Mapping[str, np.ndarray]] = []
        """The weights that were loaded before the last capture, and since."""
        self._lost: dict[int, str] = {}
        """Why a call can no longer be replayed."""
        self._fatal_backward: dict[frozenset[str], NotEvaluable] = {}
        """Operations whose backward pass has brought a worker down. Each new attempt would cost another."""
        self._process = self._start()
        self._loading = threading.Thread(target=None if after else self._load_model)
        self._load_failure: Exception | None = None
        self._after, self._spilled = after, False
        self._loading.start()

    @property
    def process_id(self) -> int:
        return self._process.id

    def spill(self) -> None:
        if not self._spilled:
            self._ask("spill")
            self._spilled = True

    def trace(self, briefly: bool = False) -> "Capture":
        return self._captured(self._ask("trace", briefly))

    def trace_variant(self, variant: "Variant") -> "Capture":
        if not self.live:
            return super().trace_variant(variant)
        return self._captured(self._ask("trace_variant", variant))

    def capture(self) -> "Capture":
        start = time.monotonic()
        capture = self._captured(self._ask("capture"))
        self._patience = _LEAST_PATIENCE + _PATIENCE * (time.monotonic() - start)
        return capture

    def run_first(self, trials: Sequence[Trial]) -> tuple[int, TrialRun]:
        return self._ask("run_first", trials, patience=self._patience)

    def use_trial(self, trial: Trial | None) -> None:
        self._ask("use_trial", trial)

    def audit(self) -> tuple[Audit, ...]:
        while True:
            try:
                audits = self._ask("audit", set(self._lost))
            except NotEvaluable:
                if self._dead:
                    continue
                raise
            return (Audit("opaque", detail=_DIVERGED),) * len(self._lost) if self._diverged else audits

    def replay(
        self, call: int, inputs: Sequence[np.ndarray], overrides: "Arguments | None" = None, *, contiguous: bool = False
    ) -> tuple[np.ndarray, ...]:
        with self._lock:
            if call not in self._lost and self._dead:
                self._restart()
            if call in self._lost:
                raise NotEvaluable(self._lost[call])
            try:
                return self._ask("replay", call, list(inputs), overrides, contiguous)
            finally:
                if overrides:  # the call as the user wrote it may be sound
                    self._lost.pop(call, None)

    def differentiate(self, request: "BackwardPass") -> "Gradients":
        operations = frozenset(each.call.place.op for each in request.program.instructions)
        with self._lock:
            for fatal, reason in self._fatal_backward.items():
                if fatal <= operations:
                    raise reason
            if self._dead:
                self._restart()
            if self._diverged:
                raise NotEvaluable(_DIVERGED)
            try:
                return super().differentiate(request)
            except NotEvaluable as error:
                if self._dead:
                    self._fatal_backward[operations] = error
                raise

    def perform(self, job: Callable[[Any], T], doing: str) -> T:
        if not self.live:
            return super().perform(job, doing)
        answer = self._ask("perform", job, doing)
        if self._capture is None:
            self._setup.append((job, doing))
        return answer

    def with_file(self, job: Callable[[Any], T], doing: str) -> T:
        return self._ask("with_file", job, doing)

    def use_inputs(self, inputs: Inputs) -> None:
        if not self._after:
            self._ask("use_inputs", inputs)
        self._load = (*self._load[:2], inputs, *self._load[3:])

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        pool, sent = ThreadPoolExecutor(1), list[Future[Any]]()

        def ask_meanwhile(*request: Any) -> None:
            """The next block is read from the other worker while this one takes in the last."""
            if sent:
                sent.pop().result()
            sent.append(pool.submit(self._ask, *request))

        try:
            self._send(weights, ask_meanwhile)
            sent.pop().result()
        finally:
            pool.shutdown(wait=False)  # As in `both`.
        self._loaded_since.append(weights)
        if self._capture:
            self._tensors.forget(weights.keys())

    def save_weights(self, path: Path) -> None:
        self._ask("save_weights", path.absolute())

    def last_seen(self, label: str) -> list[str]:
        """Lines for a message. None for a worker that was waiting."""
        return self._process.last_seen(label)

    def note_line(self) -> None:
        """For `last_seen`. Safe from a signal handler."""
        self._process.note_line()

    def stop(self) -> None:
        """Make every running and later request fail at once. Safe from any thread and from a signal handler."""
        self._stopped = True
        self._process.kill()

    def close(self) -> None:
        self.stop()
        self._loading.join()
        with self._lock:
            self._process.close()

    def _captured(self, capture: "Capture") -> "Capture":
        self._loaded_before += self._loaded_since
        self._capture, self._loaded_since, self._lost, self._diverged = capture, [], {}, False
        self._tensors.reach_through(partial(self._ask, "compute"))
        return capture

    @property
    def _tensors(self) -> StoredTensors:
        assert self._capture is not None
        return cast(StoredTensors, self._capture.tensors)

    def _send(self, weights: Mapping[str, np.ndarray], ask: Callable[..., Any]) -> None:
        """Through a small buffer: the mapping may make each array when asked, or read it from the other worker."""
        batch: dict[str, np.ndarray] = {}
        for name in weights:
            view = view_of(weights, name)
            if self._capture and name in self._tensors.held:
                for start, block in view.blocks():
                    ask("load_rows", name, start, block)
                continue
            batch[name] = view.read()
            if sum(array.nbytes for array in batch.values()) >= _BATCH_BYTES:
                ask("load_weights", batch)
                batch = {}
        ask("load_weights", batch)

    def _load_model(self) -> None:
        try:
            self.live = self._process.ask("load", *self._load)  # A model file may turn out to open a session.
        except Exception as error:
            self._load_failure = error

    def _ask(self, request: str, *arguments: Any, patience: float | None = None) -> Any:
        self._loading.join()
        with self._lock:
            if self._stopped:
                raise OnnxdiffError("The run was stopped.")
            if after := self._after:
                after()
                self._after = None
                self._load_model()
            if self._dead:
                self._restart()
            try:
                if self._load_failure:
                    raise self._load_failure
                return self._process.ask(request, *arguments, patience=patience)
            except WorkerDied as death:
                # A spilled model cannot be built again, since the other one has its memory.
                if death.call is None or self._capture is None or self._stopped or self._spilled:
                    raise self._fatal(death) from None
                self._dead = True
                if death.call != NO_CALL:
                    self._lost[death.call] = f"the worker {death}"
                raise (Crashed if death.crashed else NotEvaluable)(f"the worker {death}") from None

    def _restart(self) -> None:
        """Start a new worker, and bring it to where the last one was: the same weights and the same calls."""
        old = self._capture
        assert old is not None
        self._process, self._dead = self._start(), False
        try:
            if self._stopped:
                self._process.kill()
            self._process.ask("load", *self._load)
            for job in self._setup:
                self._process.ask("perform", *job)
            stored, held = self._tensors.slots, self._tensors.held
            if held and self._loaded_before:
                # A weight that was synced in pieces starts from its own values, which only a recording can read.
                self._process.ask("trace", True)
            for loaded in self._loaded_before:
                for name in held.keys() & loaded.keys():
                    self._process.ask("load_weights", {name: loaded[name]})
            self._send({x: old.tensors[x] for x in stored if old.values[x].kind == "parameter"}, self._process.ask)
            new = self._process.ask("trace")
            for loaded in self._loaded_since:
                self._send(loaded, self._process.ask)
        except WorkerDied as death:
            raise self._fatal(death) from None
        for name in (name for name in held if old.values[name].kind == "parameter"):
            if any(name in loaded for loaded in self._loaded_since):
                continue
            if view_of(old.tensors, name).computed(digest) != view_of(new.tensors, name).computed(digest):
                raise OnnxdiffError(
                    f"The worker crashed, and a new one builds another {name}. A large model's weights are not "
                    "copied, so seed its build() or load a checkpoint, and run again to see where it crashes."
                )
        if new.places != old.places:
            self._diverged = True
            self._lost = dict.fromkeys(range(len(old.calls)), _DIVERGED)
            return
        for call, again in zip(old.calls, new.calls, strict=True):
            if call.random or call.arguments != again.arguments:
                self._lost.setdefault(call.index, "what this call drew at random was lost when the worker died")

    def _fatal(self, death: WorkerDied) -> OnnxdiffError:
        advice = "If the model runs without onnxdiff, please report this. --verbose shows all that the worker prints."
        if death.timed_out:
            advice = "If it only needs longer, raise --timeout."
        if death.killed:
            advice = "Free some memory, or use a smaller batch."
        if not self.live:
            advice = "Check the file and the inputs. If it only needs longer or more, raise --timeout or --max-memory."
        if self._python and death.doing == STARTING:
            advice = (
                f"{self._python} must be Python 3.10 or later, with onnxdiff's dependencies and one framework's extra."
            )
        return OnnxdiffError("\n".join([f"The worker {death}.", *self._process.last_words(), advice]))
