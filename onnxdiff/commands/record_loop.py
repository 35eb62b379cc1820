"""Follow the user's loop from each recorded call, through its backward pass, to the optimizer's step."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import inf, isfinite, prod
from pathlib import Path
from typing import Any, Literal

import numpy as np

from onnxdiff.core.arrays import norm
from onnxdiff.core.capture import Clipping, Remark, Update
from onnxdiff.core.converter import Converter, Model, Optimizer, Tensor
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.nested import select
from onnxdiff.core.place import Place
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.evaluation.audit import audit_capture
from onnxdiff.recording.in_loop import LoopCall
from onnxdiff.recording.places import user_line
from onnxdiff.recording.snapshot import drawing_from
from onnxdiff.recording.trainer import Arrays, named_settings, stored
from onnxdiff.storage.reading import read_capture
from onnxdiff.storage.schema import RunOptions
from onnxdiff.storage.steps import step_folder
from onnxdiff.storage.writing import write_capture

_OVERFLOW = Remark(
    "The scaled gradients overflowed and the GradScaler skipped this step, so it was not judged. Lower its init_scale.",
    hides_results=True,
)


@dataclass(frozen=True)
class _Pending:
    call: LoopCall
    inputs: Inputs
    options: RunOptions
    folder: Path


class Unreadable(OnnxdiffError):
    """A capture was written that cannot be read."""


class Loop:
    """The `LoopListener` of `record`. Its first failure ends the recording, and is not raised into the loop."""

    def __init__(self, converter: Converter, model: Model, series: Path, scratch: Path) -> None:
        self.failure: Exception | None = None
        self._converter, self._model, self._series, self._scratch = converter, model, series, scratch
        self._pending: list[_Pending] = []
        self._update: Update | None = None
        self._seen: dict[str, Any] = {}
        """The fields of the coming update that were seen on the way to it."""
        self._unwatch: list[Callable[[], object]] = []
        self._checked = self._skipped = False
        self._updates = self._calls = self._depth = 0
        self._stepped = False

    @property
    def is_waiting(self) -> bool:
        """Whether some recorded calls are not written yet."""
        return bool(self._pending)

    def next_call(self) -> None:
        """Told of every call of the model that takes gradients, recorded or not."""
        if self._stepped:
            self.flush()
            self._updates, self._calls, self._stepped = self._updates + 1, 0, False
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
                for output in select(result, self._converter.is_tensor):
                    if self._converter.traits(output).requires_grad:
                        self._unwatch.append(self._converter.watch_gradient(output, self._going_back))
            self._pending.append(made)
        else:
            self._write(made, None)
        return result

    def reducing(self, name: str, tensor: Tensor) -> None:
        with self._guarded():
            if self._pending and not ("reduction" in self._seen or self._inside_a_call()) and self._is_gradient(tensor):
                self._seen["reduction"] = self._place(name)

    def clipping(self, name: str, by: Literal["global norm", "norm", "value"], limit: float) -> None:
        with self._guarded():
            # An infinite limit only measures the norm. After the step, the gradients are another model's.
            if self._pending and 0 < limit < inf and (self._depth or not self._stepped):
                size = norm(map(self._converter.to_array, self._gradients().values()))
                self._seen["clipping"] = Clipping(self._place(name), by, limit, size if isfinite(size) else None)

    def clipped(self, gradients: Mapping[int, Tensor]) -> None:
        with self._guarded():
            if self._update and self._depth:
                own = {name: gradients[id(x)] for name, x in self._trained().items() if id(x) in gradients}
                self._update = replace(self._update, gradients={**self._update.gradients, **self._stored(own)})

    def skipped_step(self) -> None:
        self._stepped = self._skipped = True

    def before_step(self, optimizer: Optimizer, parameters: Sequence[Tensor], scale: float = 1.0) -> None:
        self._depth += 1
        with self._guarded():
            held, trained = set(map(id, parameters)), self._trained()
            if self._depth > 1 or not any(id(each) in held for each in trained.values()):
                return
            self._stepped = True
            if self._pending and not self._update:
                stated, gradients = named_settings(optimizer.settings(), trained), self._gradients()
                settings = {meaning: (x.name, x.value) for meaning, x in stated.items()}
                self._update = Update(self._place(optimizer.name), settings, self._stored(gradients, scale), {})
                # Otherwise a second optimizer may have the rest, with settings of its own.
                if all(id(trained[name]) in held for name in gradients):
                    self._seen["groups"] = {meaning: x.by_parameter for meaning, x in stated.items()}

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
                place = self._seen.get("reduction") or self._place("backward")
                self._update = Update(place, {}, self._stored(gradients), {})
        self.flush()

    def flush(self) -> None:
        """Write the calls so far. The last one holds the update."""
        pending, update, self._pending, self._update = self._pending, self._update, [], None
        with self._guarded():
            while self._unwatch:
                self._unwatch.pop()()
        if update:
            update = replace(update, calls=self._calls, sharded=bool(pending[-1].call.gathered), **self._seen)
        for each in pending:
            self._write(each, update if each is pending[-1] else None)
        self._seen, self._skipped = {}, False

    def _write(self, each: _Pending, update: Update | None) -> None:
        converter, folder = self._converter, step_folder(self._series, each.options.step or 0)
        with self._guarded():
            each.call.watcher.close()
            if not self.failure:
                with drawing_from(None, converter), converter.prepare():
                    capture, replay = each.call.capture()
                    audits = audit_capture(capture, replay)
                capture, name = replace(capture, update=update), type(self._model).__name__
                if self._skipped:
                    capture = replace(capture, gradients=None, update=None, remarks=(*capture.remarks, _OVERFLOW))
                write_capture(folder, capture, audits, each.inputs, model=name, options=each.options)
                self._check(folder)
        shutil.rmtree(each.folder, ignore_errors=True)

    def _check(self, folder: Path) -> None:
        """Read the first capture back, so that no long job is recorded in vain."""
        if not self._checked:
            self._checked = True
            try:
                read_capture(folder)
            except OnnxdiffError as error:
                raise Unreadable(str(error)) from error

    def _going_back(self, _: Tensor) -> None:
        """A gradient has reached an output, and not yet the weights."""
        with self._guarded():
            if "stale" not in self._seen:
                held = self._gradients().values()
                self._seen["stale"] = self._calls == 1 and any(self._converter.to_array(x).any() for x in held)
            self._seen["backward"] = self._place("backward")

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

    def _stored(self, tensors: Mapping[str, Tensor], scale: float = 1.0) -> Arrays:
        arrays = {name: self._converter.to_array(x) for name, x in tensors.items()}
        parameters, gathered = self._trained(), self._pending[-1].call.gathered
        for name in list(arrays) if gathered else ():
            if name in gathered:
                shape, own = self._converter.shard_of(parameters[name])
                shard, arrays[name] = arrays[name], np.zeros(shape, arrays[name].dtype)
                arrays[name][own] = shard
            elif self._converter.local(parameters[name]) is parameters[name]:
                raise NotEvaluable(f"{name} is not sharded with the other weights, which is not judged")
            else:
                del arrays[name]  # Its layer did not run.
        if scale != 1:
            arrays = {name: np.asarray(x / scale, x.dtype) for name, x in arrays.items()}
        return stored(arrays, self._pending[-1].folder)

    def _place(self, op: str) -> Place:
        return Place("", op, *user_line(self._converter.name, Loop.record.__code__))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error
