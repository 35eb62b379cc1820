"""Follow the user's loop from each recorded call, through its backward pass, to the optimizer's step."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

from onnxdiff.core.capture import Update
from onnxdiff.core.converter import Converter, Model, Optimizer, Tensor
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.place import Place
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.audit import audit_capture
from onnxdiff.recording.in_loop import LoopCall
from onnxdiff.recording.places import user_line
from onnxdiff.recording.snapshot import drawing_from
from onnxdiff.recording.trainer import Arrays, stored
from onnxdiff.storage.schema import RunOptions
from onnxdiff.storage.steps import step_folder
from onnxdiff.storage.writing import write_capture


@dataclass(frozen=True)
class _Pending:
    call: LoopCall
    inputs: Inputs
    options: RunOptions
    folder: Path


class Loop:
    """The `LoopListener` of `record`. It never raises into the loop: its first failure ends the recording."""

    def __init__(self, converter: Converter, model: Model, series: Path, scratch: Path) -> None:
        self.failure: Exception | None = None
        self._converter, self._model, self._series, self._scratch = converter, model, series, scratch
        self._pending: list[_Pending] = []
        self._update: Update | None = None
        self._reduction: Place | None = None
        self._updates = self._calls = self._depth = 0
        self._stepped = False

    def next_call(self) -> None:
        """Told of every call of the model that takes gradients, recorded or not."""
        if self._stepped:
            self.flush()
            self._updates, self._calls, self._stepped, self._reduction = self._updates + 1, 0, False, None
        self._calls += 1
        with self._guarded():
            if self._pending and self._pending[-1].call.watcher.gradients:
                self._pending[-1].call.release_weights()

    def record(self, step: int, args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Callable[[], Any]) -> Any:
        if self.failure:
            return proceed()
        call = None
        with self._converter.prepare():
            with self._guarded():
                folder = Path(tempfile.mkdtemp(dir=self._scratch))
                call = LoopCall(self._converter, self._model, args, kwargs, folder)
            if call is None:
                return proceed()
            try:
                result = call.run(proceed)
            except BaseException:
                call.watcher.close()
                raise
        options = RunOptions(train=bool(self._model.training), step=step, update=self._updates + self._stepped)
        made = _Pending(call, Inputs(tuple(args), kwargs), options, folder)
        if self._converter.gradients_on():
            with self._guarded():
                for earlier in self._pending[-1:]:  # One backward pass through both calls must count once.
                    earlier.call.release_weights()
            self._pending.append(made)
        else:
            self._write(made, None)
        return result

    def reducing(self, name: str, tensor: Tensor) -> None:
        with self._guarded():
            if self._pending and not (self._reduction or self._inside_a_call()) and self._is_gradient(tensor):
                self._reduction = self._place(name)

    def before_step(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
        self._depth += 1
        with self._guarded():
            held = set(map(id, parameters))
            if self._depth > 1 or not any(id(each) in held for each in self._trained().values()):
                return
            self._stepped = True
            if self._pending and not self._update:
                settings = {meaning: (x.name, x.value) for meaning, x in optimizer.settings().items()}
                place, gradients = self._place(optimizer.name), self._stored(self._gradients())
                self._update = Update(place, settings, gradients, {}, self._calls, self._reduction)

    def after_step(self) -> None:
        """The weights are read after each, since several optimizers may share the model between them."""
        self._depth -= 1
        with self._guarded():
            if self._update and not self._depth:
                self._update = replace(self._update, weights=self._stored(self._trained()))

    def finish(self) -> None:
        """A block that ends before the optimizer's step leaves the gradients that this step would get."""
        with self._guarded():
            if self._pending and not self._update and (gradients := self._gradients()):
                place = self._reduction or self._place("backward")
                self._update = Update(place, {}, self._stored(gradients), {}, self._calls, self._reduction)
        self.flush()

    def flush(self) -> None:
        """Write the calls so far. The last one holds the update."""
        pending, update, self._pending, self._update = self._pending, self._update, [], None
        for each in pending:
            self._write(each, update if each is pending[-1] else None)

    def _write(self, each: _Pending, update: Update | None) -> None:
        converter, folder = self._converter, step_folder(self._series, each.options.step or 0)
        with self._guarded():
            each.call.watcher.close()
            if not self.failure:
                with drawing_from(None, converter), converter.prepare():
                    capture, replay = each.call.capture()
                    audits = audit_capture(capture, replay)
                capture, name = replace(capture, update=update), type(self._model).__name__
                write_capture(folder, capture, audits, each.inputs, model=name, options=each.options)
        shutil.rmtree(each.folder, ignore_errors=True)

    def _inside_a_call(self) -> bool:
        return not self._pending[-1].call.watcher.gradients

    def _is_gradient(self, tensor: Tensor) -> bool:
        """One of them, or all of them in one buffer."""
        own, held = self._converter.traits(tensor), [self._converter.traits(x) for x in self._gradients().values()]
        return any(x.storage == own.storage for x in held) or prod(own.shape) == sum(prod(x.shape) for x in held)

    def _trained(self) -> dict[str, Tensor]:
        parameters = self._converter.parameters(self._model)
        return {name: tensor for name, tensor in parameters.items() if self._converter.traits(tensor).requires_grad}

    def _gradients(self) -> dict[str, Tensor]:
        try:
            found = {name: self._converter.gradient(x) for name, x in self._trained().items()}
        except NotEvaluable:
            return {}
        return {name: gradient for name, gradient in found.items() if gradient is not None}

    def _stored(self, tensors: Mapping[str, Tensor]) -> Arrays:
        return stored({name: self._converter.to_array(x) for name, x in tensors.items()}, self._pending[-1].folder)

    def _place(self, op: str) -> Place:
        return Place("", op, *user_line(self._converter.name, Loop.record.__code__))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error
