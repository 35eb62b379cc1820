"""For `--watch`: keep workers from one run to the next, for as long as every file that they have read stays the same.

Each run makes all its requests as if its workers were new. A kept one gives its earlier answer where it has one.
"""

import io
import pickle
import threading
import time
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import xxhash

from onnxdiff.core.scratch import scratch_folder
from onnxdiff.errors import NotEvaluable
from onnxdiff.recording.cache import FragmentCache
from onnxdiff.sides.activity import OUTDATED
from onnxdiff.sides.file_notes import Notes
from onnxdiff.sides.process import WorkerDied, WorkerProcess

_REMEMBERED = ("capture", "audit", "run_first")
_HARMLESS = ("replay", "compute", "perform", "save_weights")
"""These leave the model and its recording as they were. A request that is listed nowhere here ends the keeping."""
_RECORDING_AGAIN = ("capture", "trace", "trace_variant", "use_inputs", "use_trial")
_UNDONE_AFTER_A_TRIAL = ("load_weights", "load_rows")
_COARSEST_CLOCK = 2 * 10**9  # of a file system, in nanoseconds


class Outdated(Exception):
    """A worker was made ready for another run than this one. The run can start again, and then gets a new worker."""


class KeptWorker(WorkerProcess):
    """It has a folder of its own, and outlives `kill` and `close` unless it is at work. `end` ends it."""

    def __init__(self, since: int, framework: Any, settings: dict[str, Any]) -> None:
        """With `framework`, as `Notes` has it, that one is imported at once."""
        self._scratch = ExitStack()
        super().__init__(self._scratch.enter_context(scratch_folder()), **settings)
        self.settings, self.began = settings, time.time_ns()
        self.spoiled = self._busy = self._on_trial = False
        self._setup: list[tuple[bytes, Any]] = []
        """The requests that build the model and give it its weights, each with its answer."""
        self._answers: dict[bytes, Any] = {}
        self._needed: set[Path] = set()
        """The files that those answers may refer to."""
        self._asked: list[str] = []
        """In this run."""
        self._moved_on = False
        """Its recording is no longer the one that the answers are about."""
        self._failure: Exception | None = None
        self._starting = threading.Thread(target=self._start, args=(since, framework))
        self._starting.start()

    @property
    def notes(self) -> Notes:
        return Notes.of(self._folder)

    def ask(self, request: str, *arguments: Any, patience: float | None = None) -> Any:
        self._busy = True
        try:
            self._starting.join()
            if self._failure:
                raise self._failure
            return self._answer(request, arguments, patience)
        except NotEvaluable:
            raise
        except BaseException as error:
            self.spoiled = True
            if isinstance(error, WorkerDied) and self.status == OUTDATED and request == "load":
                raise Outdated from None
            raise
        finally:
            self._busy = False
            self._asked.append(request)

    def kill(self) -> None:
        if self._busy or self.spoiled:
            self.spoiled = True
            super().kill()

    def close(self) -> None:
        if self._busy or self.spoiled:
            super().close()

    def rest(self) -> None:
        """After a run."""
        self.spoiled = self.spoiled or self._on_trial or self.status is not None
        if self.spoiled:
            self.close()
        if self.spoiled or self._moved_on:
            self._answers, self._needed, self._moved_on = {}, set(), False
        for file in set(self._folder.glob("*.tensors")) - self._needed:
            file.unlink()
        self._asked = []

    def end(self) -> None:
        self.spoiled = True
        self.kill()
        self._starting.join()
        self.close()
        self._scratch.close()

    def _start(self, since: int, framework: Any) -> None:
        try:
            super().ask("take_notes", [FragmentCache.default().folder], since, framework)
        except Exception as error:
            # Without a head start, the same failure would only come again.
            self._failure = Outdated() if framework else error

    def _answer(self, request: str, arguments: tuple[Any, ...], patience: float | None) -> Any:
        if request in ("load", "perform") and {"load", "perform"}.issuperset(self._asked):
            return self._set_up(request, arguments)
        if request in _RECORDING_AGAIN and (request != "capture" or "capture" in self._asked):
            self._moved_on = True
        if request == "use_trial":
            self._on_trial = arguments[0] is not None
        is_undone = self._on_trial and request in _UNDONE_AFTER_A_TRIAL
        if request not in (*_REMEMBERED, *_HARMLESS, *_RECORDING_AGAIN) and not is_undone:
            self.spoiled = True
        if request not in _REMEMBERED or self._moved_on or self.spoiled:
            return super().ask(request, *arguments, patience=patience)
        if (key := _digest(request, arguments)) not in self._answers:
            self._answers[key] = super().ask(request, *arguments, patience=patience)
            self._needed.update(self._folder.glob("*.tensors"))
        return self._answers[key]

    def _set_up(self, request: str, arguments: tuple[Any, ...]) -> Any:
        key, position = _digest(request, arguments), len(self._asked)
        if position == len(self._setup) and not self._answers:
            self._setup.append((key, super().ask(request, *arguments)))
        if position == len(self._setup) or self._setup[position][0] != key:
            raise Outdated
        # An exported file is read by native code, which nobody hears.
        self.spoiled = self.spoiled or self._setup[0][1] is False
        return self._setup[position][1]


class Keeper:
    """The workers of the latest run by side, and for each a spare that has only imported its framework."""

    def __init__(self, beside: "Keeper | None" = None) -> None:
        """Bytecode that an older keeper, `beside` this one, does not trust is not trusted here either."""
        self._since: int = beside._since if beside else time.time_ns() - _COARSEST_CLOCK
        self.workers: dict[str, KeptWorker] = {}
        self._spares: dict[str, KeptWorker] = {}
        self._given: set[str] = set()
        self._has_room = True

    def start(self, side: str, folder: Path, **settings: Any) -> WorkerProcess:
        """In the place of `WorkerProcess`. One that replaces a crashed worker is an ordinary one."""
        if side in self._given:
            return WorkerProcess(folder, **settings)
        self._given.add(side)
        if side not in self.workers:
            has_spare = side in self._spares
            self.workers[side] = self._spares.pop(side) if has_spare else KeptWorker(self._since, None, settings)
        return self.workers[side]

    def rest(self, *, spares: bool = True) -> None:
        """After a run. The workers that cannot be kept are stopped, and still have their notes."""
        self._given.clear()
        for side, worker in self.workers.items():
            worker.rest()
            wanted = spares and self._has_room and (side == "a" or worker.spoiled) and side not in self._spares
            if wanted and (framework := worker.notes.framework):
                self._spares[side] = KeptWorker(self._since, framework, worker.settings)

    def drop_outdated(self, also: Collection[str] = ()) -> None:
        """Before a run. `also` names sides."""
        for group in (self.workers, self._spares):
            for side, worker in list(group.items()):
                is_named = side in also and group is self.workers
                if is_named or worker.spoiled or worker.status is not None or worker.notes.changed():
                    group.pop(side).end()

    def make_room(self) -> None:
        """For models that do not fit in memory together."""
        self._has_room = False
        self.close()

    def close(self) -> None:
        self._given.clear()
        for group in (self.workers, self._spares):
            while group:
                group.popitem()[1].end()


def _digest(*message: Any) -> bytes:
    pickler = pickle.Pickler(body := io.BytesIO())
    pickler.fast = True  # Equal messages then give equal bytes, whichever objects they share.
    pickler.dump(message)
    return xxhash.xxh3_128_digest(body.getbuffer())
