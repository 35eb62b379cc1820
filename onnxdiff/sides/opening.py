"""Open the sides of one run, so that they fail together and leave nothing behind."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import EVAL_ONLY, Mode
from onnxdiff.core.processes import default_memory
from onnxdiff.core.scratch import scratch_folder
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.sides.memory import watching_memory
from onnxdiff.sides.names import ModelSource
from onnxdiff.sides.process import WorkerProcess
from onnxdiff.sides.quiet import silenced
from onnxdiff.sides.side import Side
from onnxdiff.sides.subject import Subject, mode_for
from onnxdiff.sides.worker import WorkerSide

if TYPE_CHECKING:
    from onnxdiff.sides.keeping import Keeper

_FILE_SECONDS = 600
"""An exported file may come from anywhere, so its worker has a timeout even where none was asked for."""


@contextmanager
def open_sides(
    subjects: Mapping[Any, Subject],
    inputs: Inputs,
    *,
    timeout: float | None = None,
    max_memory: float | None = None,
    verbose: bool = False,
    mode: Mode = EVAL_ONLY,
    one_at_a_time: bool = False,
    outputs: Sequence[Path] = (),
    keeper: "Keeper | None" = None,
) -> Iterator[list[Side]]:
    """The subjects' sides in order. Errors name their side, by its key in `subjects`.

    A model that is compared with a capture takes that capture's mode, and its inputs where none are given.
    Two models in workers raise `BothDoNotFit` where that is so. With `one_at_a_time`, the first is built only at its
    first request, and the second's weights have by then gone to a file. A worker that reads one of the `outputs` fails.
    """
    run = _Supervisor()
    sides: list[Side] = []
    if keeper and one_at_a_time:
        keeper.make_room()
    if any(subject.kind for subject in subjects.values()):
        from onnxdiff.sides import file_sides  # Two model files need not wait for onnx and pydantic.
        from onnxdiff.sides.capture_side import StoredSide

        captures = file_sides.read_captures(subjects)
        inputs, mode = file_sides.inputs_for(subjects, captures, inputs), mode_for(subjects.values(), mode)
    with ExitStack() as stack:
        for key, subject in subjects.items():
            folder = stack.enter_context(scratch_folder())
            label = f"side {key} ({subject.name})"
            side: Side
            if isinstance(subject.model, ModelSource) or subject.kind in ("onnx", "program"):
                exported = subject.kind is not None
                side = WorkerSide(
                    replace(subject.model, framework=None) if exported else subject.model,
                    inputs,
                    device=subject.device,
                    folder=folder,
                    timeout=timeout or (_FILE_SECONDS if exported else None),
                    memory=(max_memory or default_memory()) if exported else None,
                    verbose=verbose,
                    mode=mode,
                    python=subject.python,
                    outputs=outputs,
                    after=(lambda: sides[1].spill()) if one_at_a_time and not sides else None,
                    start=partial(keeper.start, key) if keeper else WorkerProcess,
                )
                run.workers[label] = side
                stack.callback(side.close)
            elif subject.kind:
                side = run.guarded(label, StoredSide)(captures[key])
            else:
                if not verbose:
                    stack.enter_context(silenced())
                side = run.guarded(label, _local_side)(subject, inputs, mode, folder, stack, subjects.values())
            sides.append(cast(Side, _GuardedSide(side, label, run)))
        # Ending a large process takes a while, so all are told before any is waited for.
        stack.callback(run.stop)
        stack.enter_context(_on_interrupt(run.interrupt))
        if are_two_workers(subjects.values()):
            stack.enter_context(watching_memory(run.process_ids, max_memory, run.fail, one_at_a_time=one_at_a_time))
        try:
            with run.raising_the_first_failure():
                yield sides
        except KeyboardInterrupt as interrupt:
            interrupt.args = tuple(line for label, worker in run.workers.items() for line in worker.last_seen(label))
            raise


def are_two_workers(subjects: Iterable[Subject]) -> bool:
    return [isinstance(each.model, ModelSource) and not each.kind for each in subjects] == [True, True]


def _local_side(
    subject: Subject, inputs: Inputs, mode: Mode, folder: Path, stack: ExitStack, everyone: Iterable[Subject]
) -> Side:
    from onnxdiff.core.registry import converter_for
    from onnxdiff.sides.local import LocalSide  # It needs onnx, as the registry does.

    converter = converter_for(subject.model)
    # Preparing takes milliseconds unless it is held already, and a run makes hundreds of requests.
    stack.enter_context(converter.prepare())
    side = LocalSide(
        converter, subject.model, inputs, device=subject.device, folder=folder, mode=mode, recipe=subject.recipe
    )
    # Two sides that share a tensor may want it in two places.
    models = [each.model for each in everyone if converter.is_model(each.model)]
    tensors = [id(tensor) for model in models for tensor in converter.parameters(model).values()]
    if len(tensors) == len(set(tensors)):
        side.keep_on_device(stack)
    stack.callback(side.close)
    return side


class _Supervisor:
    """The first failure stops every side, so that nobody waits for the other one, and every side then raises it."""

    def __init__(self) -> None:
        self.workers: dict[str, WorkerSide] = {}
        self._failures: list[BaseException] = []

    def fail(self, error: BaseException) -> BaseException:
        self._failures.append(error)
        self.stop()
        return self._failures[0]

    @contextmanager
    def raising_the_first_failure(self) -> Iterator[None]:
        """A weight is read past the guard, from a worker that may have been stopped. An import can turn Ctrl-C into
        another exception.
        """
        try:
            yield
        except Exception as error:
            if (first := self.fail(error)) is not error:
                raise first from None
            raise

    def process_ids(self) -> list[int]:
        return [worker.process_id for worker in self.workers.values()]

    def interrupt(self) -> None:
        for worker in self.workers.values():
            worker.note_line()
        self.fail(KeyboardInterrupt())

    def stop(self) -> None:
        for worker in self.workers.values():
            worker.stop()

    def guarded(self, label: str, request: Callable[..., Any]) -> Callable[..., Any]:
        def ask(*args: Any, **kwargs: Any) -> Any:
            if self._failures:
                raise self._failures[0]
            try:
                return request(*args, **kwargs)
            except NotEvaluable:
                raise
            except OnnxdiffError as error:
                error.args = (f"{label}: {error}",)
                first = self.fail(error)
            except Exception as error:
                first = self.fail(error)
            raise first

        return ask


class _GuardedSide:
    def __init__(self, side: Side, label: str, run: _Supervisor) -> None:
        self._side = side
        self._label = label
        self._run = run

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._side, name)
        return self._run.guarded(self._label, member) if callable(member) else member


@contextmanager
def _on_interrupt(action: Callable[[], object]) -> Iterator[None]:
    """Act on Ctrl-C before it is raised: on its way out it waits for the threads that wait for the sides."""
    in_main = threading.current_thread() is threading.main_thread()
    # These count only where they have been made to act as Ctrl-C, as the command does.
    alike = [x for x in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(x) is signal.default_int_handler]
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, *alike) if in_main}
    previous = {int(number): handler for number, handler in handlers.items() if callable(handler)}

    def handle(number: int, frame: Any) -> None:
        action()
        previous[number](number, frame)

    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
