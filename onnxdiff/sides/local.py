"""A side whose model lives in this process."""

import random
import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Arguments, Capture, Remark
from onnxdiff.core.converter import Converter, Listener, Model, Tensor
from onnxdiff.core.files import replacing
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import EVAL_ONLY, LABEL, NO_RECIPE, Mode, Recipe
from onnxdiff.core.program import Replay
from onnxdiff.core.trial import Trial, TrialRun
from onnxdiff.core.views import view_of
from onnxdiff.errors import DeviceLost, NotEvaluable, OnnxdiffError, OutOfSpace
from onnxdiff.evaluation.background_audit import BackgroundAudit
from onnxdiff.recording.failures import cause_of, is_of_the_machine, missing_kernel, stack_of, user_error, user_line
from onnxdiff.recording.fitting import advice_on, fitted, repair_of
from onnxdiff.recording.in_place import large_weights
from onnxdiff.recording.index_guard import IndexGuard
from onnxdiff.recording.recording import Recording, record
from onnxdiff.recording.runs import run_with_loss
from onnxdiff.recording.trainer import Trainer, leaving_no_trace
from onnxdiff.recording.trials import TrialRunner, as_one_call
from onnxdiff.sides.packages import overwritten_packages
from onnxdiff.sides.side import Side
from onnxdiff.sides.variant import Variant, call_layers

T = TypeVar("T")

# A converter's patches and the random generators belong to the whole process.
_ONE_REQUEST = threading.RLock()


class LocalSide(Side):
    """Between requests the model, the frameworks and the generators are as they were found, bar `keep_on_device`."""

    def __init__(
        self,
        converter: Converter,
        model: Model,
        inputs: Inputs,
        *,
        device: str | None,
        folder: Path,
        mode: Mode = EVAL_ONLY,
        recipe: Recipe = NO_RECIPE,
    ) -> None:
        self._mode = mode
        self._recipe = recipe.for_run(mode, has_label=LABEL in inputs.kwargs)
        self.converter = converter
        self.model = model
        self._inputs = inputs
        self._wanted_device = device
        self._folder = folder
        self._device: str | None = None
        self._recording: Recording | None = None
        self._parameters: Mapping[str, Tensor] = {}
        """As they were at the last capture."""
        self._background: BackgroundAudit | None = None
        self._closed = False
        self._devices: set[str] = set()
        """Those that the model has run on."""
        self._only: Sequence[str] | None = None
        self._usual: tuple[Inputs, Recipe] | None = None
        """What a trial that is being recorded has put aside."""
        self._may_raise = False

    @property
    def recording(self) -> Recording:
        assert self._recording is not None, "capture() comes first"
        return self._recording

    @property
    def _held(self) -> Container[str]:
        return self._recording.tensors.held if self._recording else ()

    @property
    def device(self) -> str:
        assert self._device is not None, "only inside a request"
        return self._device

    def native_inputs(self) -> Inputs:
        """New tensors on the model's device. A label is among the keywords, as `LABEL`."""
        return self._native(self._inputs, self.device)

    def _fitted(self, trial: Trial) -> Trial:
        """With its inputs in the dtypes that the model was found to take."""

        def cast(inputs: Inputs) -> Inputs:
            pairs = zip(inputs.arrays(), self._inputs.arrays(), strict=True)
            return self._inputs.with_arrays(array.astype(like.dtype, copy=False) for array, like in pairs)

        return replace(trial, inputs=cast(trial.inputs), earlier=trial.earlier and cast(trial.earlier))

    @property
    def has_call_model(self) -> bool:
        return self._recipe.call_model is not None

    @property
    def trainer(self) -> Trainer:
        return Trainer(self.converter, self.model, self._recipe, self.native_inputs, self._folder, self._held)

    def trace(self, briefly: bool = False) -> Capture:
        whole = self._inputs
        if briefly and (sample := self._first_sample(whole)):
            self._inputs = sample
            try:
                # Several outputs pair by their shapes, which a sample changes.
                if len((capture := self._capture(judged=False)).outputs) == 1:
                    return capture
            except OnnxdiffError:
                pass  # The model may take no other size of batch.
            finally:
                self._inputs = whole
        return self._capture(judged=False, may_raise=self._may_raise)

    def trace_variant(self, variant: Variant) -> Capture:
        usual = self._inputs, self._mode, self._recipe
        self._inputs, self._mode = variant.inputs, replace(self._mode, train=variant.train)
        if variant.layers:
            self._recipe = Recipe(call_model=partial(call_layers, self.converter, variant.layers))
        try:
            # A worker keeps its model in one mode between requests, so the mode is set here again.
            with self._request(), self.converter.running(self.model, train=variant.train, device=None):
                self.check_indices(variant.inputs)
                return self._capture(judged=False)
        except DeviceLost:
            raise
        except Exception as error:
            raise NotEvaluable(cause_of(error)) from error
        finally:
            self._inputs, self._mode, self._recipe = usual

    def run_first(self, trials: Sequence[Trial]) -> tuple[int, TrialRun]:
        with self._request() as device:
            native = partial(self._native, device=device)
            runner = TrialRunner(self.converter, self.model, self._recipe, self.recording, native, device, self._folder)
            return runner.first_that_runs([*map(self._fitted, trials)])

    def use_trial(self, trial: Trial | None) -> None:
        if self._usual:
            (self._inputs, self._recipe), self._usual = self._usual, None
        if trial:
            self._usual = self._inputs, self._recipe
            self._recipe, self._inputs = as_one_call(self.converter, self._recipe, self._fitted(trial))

    def capture(self) -> Capture:
        return self._capture(judged=True, may_raise=self._may_raise and not self._usual)

    def allow_raising(self) -> None:
        """From now on, a run that raises on the given inputs is captured up to there."""
        self._may_raise = True

    def audit(self, replay: Replay | None = None) -> tuple[Audit, ...]:
        with self._request():
            background, self._background = self._background or BackgroundAudit(self.recording.capture), None
            try:
                return background.finish(replay or self.replay)
            finally:
                background.stop()

    def replay(
        self, call: int, inputs: Sequence[np.ndarray], overrides: Arguments | None = None, *, contiguous: bool = False
    ) -> tuple[np.ndarray, ...]:
        with self._request():
            return self.recording.replay(call, inputs, overrides, contiguous=contiguous)

    def perform(self, job: Callable[["LocalSide"], T], doing: str) -> T:
        with self._request():
            try:
                return job(self)
            finally:
                self._drop_copies()

    def check_indices(self, inputs: Inputs) -> None:
        """Inside a request, raise `NotEvaluable` if these made-up inputs would take an index out of range on a GPU.

        Ids in range are not enough: a longer input may pass the end of a table of positions.
        """
        if self.device == "cpu":
            return
        native, converter = self._native(inputs, self.device), self.converter
        with leaving_no_trace(converter, self.model, self._folder, self._held), _random_state_kept():
            try:
                with converter.listening(IndexGuard(converter)):
                    run_with_loss(converter, self.model, self._recipe, native.args, native.kwargs)
            except NotEvaluable:
                raise
            except Exception:
                pass  # The run itself meets any other failure again, and knows what to make of it.

    def run_with(self, listener: Listener, inputs: Inputs) -> None:
        """Inside a request, run the model once and record nothing. Large weights that change are not put back."""
        converter = self.converter
        forms = fitted(inputs, map(converter.traits, converter.parameters(self.model).values()))
        native, large = self._native(forms[0], self.device), large_weights(converter, self.model)
        kept = leaving_no_trace(converter, self.model, self._folder, large)
        with kept, converter.saving_nothing(), converter.listening(listener):
            run_with_loss(converter, self.model, replace(self._recipe, loss=None), native.args, native.kwargs)

    def use_inputs(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def narrow(self, only: Sequence[str]) -> None:
        """From now on, audit nothing unasked, and export only around the calls that these patterns name, if any."""
        self._only = only

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        with self._turn():
            parameters = self.converter.parameters(self.model)
            # The model works those out itself. Overwriting a wrong table would hide it until the next load.
            unsaved = self.converter.unsaved(self.model)
            for name in (name for name in weights if name not in unsaved):
                if name in self._held and (view := view_of(weights, name)).is_held:
                    for start, block in view.blocks():
                        self.load_rows(name, start, block)
                else:
                    self.converter.assign(parameters[name], weights[name])
            if self._recording:
                self._recording.tensors.forget(weights.keys())

    def load_rows(self, name: str, start: int, rows: np.ndarray) -> None:
        """Overwrite a part of a weight that the last capture left in place."""
        with self._turn():
            tensor = self._parameters[name]
            self.converter.assign(self.converter.rows(tensor, start, start + len(rows)), rows)
            self.recording.tensors.forget([name])

    def save_weights(self, path: Path) -> None:
        with self._turn(), replacing(path) as draft:
            self.converter.save_weights(self.model, draft)

    def close(self) -> None:
        """Wait until another thread's request has put the model back, and refuse any later one."""
        self._closed = True
        with _ONE_REQUEST:
            self._stop_auditing()
            self._recording = None

    @contextmanager
    def running(self) -> Iterator[str]:
        """Keep the model in its mode and on its device. Requests inside this expect the converter to be prepared."""
        with ExitStack() as stack:
            running = self.converter.running(self.model, train=self._mode.train, device=self._wanted_device)
            self._device = self._entered(stack, running)
            self._devices.add(self._device)
            try:
                yield self._device
            finally:
                self._device = None

    def keep_on_device(self, stack: ExitStack) -> None:
        """Move the model once, and back when the stack closes."""
        if self._wanted_device:
            stack.enter_context(self._checking_devices())
            self._entered(stack, self.converter.on_device(self.model, self._wanted_device))

    def _entered(self, stack: ExitStack, moving: AbstractContextManager[T]) -> T:
        try:
            return stack.enter_context(moving)
        except OnnxdiffError:
            raise
        except Exception as error:
            if self._wanted_device is None:
                raise
            advice = "Check that its GPU build is installed and sees the device, or choose cpu."
            raise OnnxdiffError(
                f"{self.converter.name} cannot use the device {self._wanted_device}: {cause_of(error)}\n"
                f"{overwritten_packages() or advice}"
            ) from error

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with _ONE_REQUEST:
            if self._closed:
                raise OnnxdiffError("The run was stopped.")
            yield

    @contextmanager
    def _request(self) -> Iterator[str]:
        with self._turn(), self._checking_devices():
            if self._device is not None:
                yield self._device
                return
            with _random_state_kept(), self.converter.prepare(), self.running() as device:
                yield device

    @contextmanager
    def _checking_devices(self) -> Iterator[None]:
        """A kernel's error shows late, and code in between may have caught it. So each request ends with a probe."""
        try:
            yield
        finally:
            for device in self._devices - {"cpu"}:
                try:
                    self.converter.to_array(self.converter.to_tensor(np.zeros(1, np.float32), device))
                except Exception as error:
                    raise DeviceLost(device, cause_of(error)) from error

    def _drop_copies(self) -> None:
        if self._recording:
            self._recording.tensors.copies.drop()

    def _capture(self, *, judged: bool, may_raise: bool = False) -> Capture:
        with self._request() as device:
            self._stop_auditing()
            self._parameters = self.converter.parameters(self.model)
            traits = [self.converter.traits(each) for each in self._parameters.values()]
            self._devices.update(each.device for each in traits)
            forms = fitted(self._inputs, traits)
            self._recording = self._record(forms, device, judged=judged, may_raise=may_raise)
            capture = self._recording.capture
            mixed = device != "cpu" and overwritten_packages()
            return replace(capture, remarks=(*capture.remarks, Remark(mixed))) if mixed else capture

    def _first_sample(self, inputs: Inputs) -> Inputs | None:
        """In training, the samples of a batch depend on each other."""
        return None if self._mode.train or self._recipe.loss else inputs.first_sample()

    def _start_auditing(self, capture: Capture) -> None:
        self._background = BackgroundAudit(capture)

    def _stop_auditing(self) -> None:
        if self._background:
            self._background.stop()
            self._background = None

    def _record(self, forms: Sequence[Inputs], device: str, *, judged: bool, may_raise: bool) -> Recording:
        def recorded(inputs: Inputs, *, raising: bool = False) -> Recording:
            native = self._native(inputs, device)
            with _random_state_kept():
                return record(
                    self.converter,
                    self.model,
                    native.args,
                    native.kwargs,
                    device=device,
                    folder=self._folder,
                    recipe=self._recipe,
                    plain_run="none" if not judged else "after" if self._recording else "before",
                    on_export=self._start_auditing if judged and self._only is None else lambda capture: None,
                    spent=self._recording.tensors.path if self._recording and not self._usual else None,
                    in_place=not self._mode.steps,
                    only=self._only or (),
                    raising=raising,
                )

        refusals = []
        for inputs in forms:
            try:
                recording = recorded(inputs)
                self._inputs = inputs
                return recording
            except OutOfSpace as error:
                raise OnnxdiffError("\n".join([str(error), *user_line(stack_of(error))])) from error
            except (Exception, SystemExit):
                # Only a model that fails without us is at fault, and its traceback then has no frame of ours.
                refusal = self._failure_of_plain_run(inputs, device, with_loss=True)
                if refusal is None:
                    raise
                refusals.append(refusal)
        return self._refused(forms[0], device, refusals[0], partial(recorded, raising=True) if may_raise else None)

    def _refused(
        self, inputs: Inputs, device: str, error: BaseException, recorded: Callable[[Inputs], Recording] | None
    ) -> Recording:
        """The run up to its error, where that is wanted and the model's own code is at fault. Else this raises."""

        def runs(other: Inputs) -> bool:
            return self._failure_of_plain_run(other, device) is None

        in_loss = self._recipe.loss is not None and runs(inputs)
        repair = None if in_loss or missing_kernel(error) else repair_of(inputs, runs)
        if in_loss and LABEL not in inputs.kwargs:
            repair = "Give a label with --label."
        mixed = device != "cpu" and overwritten_packages()
        if recorded and not mixed and not is_of_the_machine(error, ()):
            recording = recorded(inputs)
            capture, failure = recording.capture, recording.capture.failure
            # Inputs that forward() does not even take have started none of the model's code.
            started = failure and (capture.calls or failure.replays or failure.call.place.file)
            dtypes = [capture.values[name].dtype for name in failure.call.inputs] if failure else []
            if failure and started and not is_of_the_machine(error, dtypes):
                self._inputs, failure = inputs, replace(failure, in_loss=in_loss, advice=repair)
                return replace(recording, capture=replace(capture, failure=failure))
        if in_loss:
            advice = repair or "Check the label's shape and dtype."
            raise user_error("loss(output, label) fails", error, advice) from error
        advice = missing_kernel(error) or repair or advice_on(inputs)
        if mixed:
            advice = f"{advice}\n{mixed}"
        raise user_error(f"The model fails on its input ({inputs})", error, advice) from error

    def _failure_of_plain_run(self, inputs: Inputs, device: str, *, with_loss: bool = False) -> BaseException | None:
        """What the model raises without onnxdiff's patches. A failure of our own code around it passes through."""
        native = self._native(inputs, device)
        recipe = self._recipe if with_loss else replace(self._recipe, loss=None)
        with leaving_no_trace(self.converter, self.model, self._folder), self.converter.unpatched():
            try:
                run_with_loss(self.converter, self.model, recipe, native.args, native.kwargs)
            except (Exception, SystemExit) as error:
                return error
        return None

    def _native(self, inputs: Inputs, device: str) -> Inputs:
        def convert(array: np.ndarray) -> Any:
            try:
                return self.converter.to_tensor(array, device)
            except (TypeError, ValueError) as error:
                message = f"{self.converter.name} takes no {array.dtype.name} input. Give it in a usual dtype."
                raise OnnxdiffError(message) from error

        return inputs.map_arrays(convert)


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Python's and NumPy's generators. The framework's own are the converter's business."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
