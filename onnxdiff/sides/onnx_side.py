"""An `.onnx` file as one side of a comparison. Its nodes are the calls, and ONNX Runtime is its framework."""

import copy
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx

from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Arguments, Call, Capture
from onnxdiff.core.draws import well_conditioned_inputs
from onnxdiff.core.fragment import Fragment
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.place import Place
from onnxdiff.core.program import Replay
from onnxdiff.core.trial import Trial, TrialRun
from onnxdiff.errors import NotEvaluable, OnnxdiffError
from onnxdiff.recording.store import TensorWriter
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import exact
from onnxdiff.reference.deviation import Deviation, deviation
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reference.runtime import Session, Settings, placement, usable
from onnxdiff.sides.script import Script
from onnxdiff.sides.side import Side
from onnxdiff.storage import untrusted
from onnxdiff.storage.limits import Refused
from onnxdiff.storage.onnx_file import read_onnx
from onnxdiff.storage.onnx_float_form import FloatForm, float_form
from onnxdiff.storage.onnx_inputs import dynamic_axes, fed
from onnxdiff.storage.onnx_names import place_of
from onnxdiff.storage.onnx_sharing import unshared
from onnxdiff.storage.onnx_walk import NodeFails, Step, Walk

T = TypeVar("T")


class OnnxSide(Side):
    """The values go into `folder`, which must outlive the side. Places and errors name `shown`, or else the file."""

    live = False

    def __init__(
        self,
        path: Path,
        inputs: Inputs,
        *,
        folder: Path,
        shown: Path | None = None,
        device: str = "cpu",
        script: Script | None = None,
    ) -> None:
        self.source = path
        self.file = unshared(read_onnx(path))
        """As it is stored."""
        self._file = self.file
        """What a capture runs: that or its float form, with the weights that were loaded."""
        self._path, self._inputs, self._folder = shown or path, inputs, folder
        self.device = usable(device)
        self.feed: dict[str, np.ndarray] = {}
        """The graph's inputs in the last capture."""
        self._script = script
        self._results: list[str] = []
        """The names of the values that the graph gives."""
        self._steps: Sequence[Step | None] = ()
        self._capture: Capture | None = None
        self._usual: Inputs | None = None

    def capture(self) -> Capture:
        import onnxruntime

        model, path = self._file.model, self._path
        try:
            store = TensorWriter(self._folder / f"{uuid.uuid4().hex}.tensors")
            walk = Walk(self._file, path.absolute(), store, self.device)
            inputs, results = self._walked(walk)
        except (Refused, TypeError, LookupError, *untrusted.ONNX_ERRORS) as error:
            if "bad_alloc" in str(error) or "Failed to allocate" in str(error):
                raise MemoryError from error
            cause = f"it has a value that is no tensor of numbers ({error!r})" if isinstance(error, KeyError) else error
            raise OnnxdiffError(
                f"Cannot run {path} on {self._inputs}: {cause}\nCheck the file and the inputs."
            ) from error
        environment = {"framework": "onnxruntime", "version": onnxruntime.__version__, **placement(self.device)}
        environment["producer"] = f"{model.producer_name} {model.producer_version}".strip()
        environment["opset"] = str(next((each.version for each in model.opset_import if not each.domain), ""))
        self._steps = walk.steps
        self._capture = Capture(tuple(walk.calls), walk.values, walk.tensors, inputs, results, environment)
        if not (self._script and self._script.call_model):  # A script's own inputs declare nothing.
            self._capture = replace(self._capture, dynamic_axes=dynamic_axes(self.file, list(self.feed)))
        return self._capture

    def _walked(self, walk: Walk) -> tuple[dict[str, str], dict[str, str]]:
        """The names of the inputs and of the outputs, by their paths."""
        script = self._script if self._script and self._script.call_model else None
        given = fed(self._file, Inputs((), script.feed(self._inputs)) if script else self._inputs, self._path)
        self.feed = dict(given.values())
        if script:
            inputs = script.record_before(walk, self._inputs, self.feed)
        else:
            inputs = {key: walk.add(*each, "input") for key, each in given.items()}
        self._results = walk.run(list(self.outputs.values()))
        if script:
            return inputs, script.record_after(walk, self._inputs, inputs, self._results)
        return inputs, dict(zip(self.outputs, self._results, strict=True))

    @cached_property
    def outputs(self) -> dict[str, str]:
        """The names of the graph's outputs, by their paths."""
        return _outputs(self.file.model)

    @cached_property
    def form(self) -> FloatForm:
        return float_form(self.file)

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        return self._file.stored

    @property
    def halves(self) -> set[str]:
        """The values that the last capture computed in float16."""
        values = self._capture.values.values() if self._capture else ()
        return {value.name for value in values if value.kind == "result" and value.dtype == "float16"}

    def use_float_form(self, ceilings: Mapping[str, float] | None) -> list[str]:
        """From now on, capture the file without its quantisation. Gives the names of the quantised weights."""
        if ceilings is not None:
            self.form = float_form(self.file, lambda name: ceilings.get(name, 0))
        self._file = self.form.file
        return [name for name, rounding in self.form.roundings.items() if rounding.weight is not None]

    def run_file(
        self, settings: Settings | None = None, feed: Mapping[str, np.ndarray] | None = None
    ) -> dict[str, np.ndarray]:
        """The outputs of the whole file, by name. Without settings it runs as its user runs it."""
        if self._script and not settings:
            return dict(
                zip(
                    (x.name for x in self.file.model.graph.output),
                    self._script.served.run(feed or self.feed),
                    strict=True,
                )
            )
        session = Session(str(self.source), self.device, settings or Settings())
        return session.run(feed or self.feed, list(self.outputs.values()))

    def feed_of(self, inputs: Inputs) -> dict[str, np.ndarray]:
        return dict(fed(self.file, inputs, self._path).values())

    def failing_node(self, inputs: Inputs) -> onnx.NodeProto | None:
        other = copy.copy(self)
        other.use_inputs(inputs)
        try:
            OnnxSide.capture(other)
        except OnnxdiffError as error:
            return error.__cause__.node if isinstance(error.__cause__, NodeFails) else None
        return None

    def returned(self, outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The side's outputs by path, given the graph's by name."""
        if self._script and self._script.call_model:
            return self._script.returned(self._inputs, [outputs[name] for name in self.outputs.values()])
        return {path: outputs[name] for path, name in self.outputs.items()}

    def place_of(self, node: onnx.NodeProto) -> Place:
        return place_of(node, self.file.model.producer_name, self._path.absolute())

    def with_file(self, job: Callable[[Any], T], doing: str) -> T:
        return job(self)

    def run_first(self, trials: Sequence[Trial]) -> tuple[int, TrialRun]:
        refusal = "an exported file runs only as it was stored"
        for position, trial in enumerate(trials):
            if trial.float64 or trial.same_draws:
                continue
            other = copy.copy(self)
            other.use_inputs(trial.inputs)
            try:
                capture = OnnxSide.capture(other)
            except OnnxdiffError as error:
                refusal = str(error).partition("\n")[0]
                continue
            return position, TrialRun({path: np.array(capture.tensors[x]) for path, x in capture.outputs.items()})
        raise NotEvaluable(refusal)

    def use_trial(self, trial: Trial | None) -> None:
        usual = self._usual or self._inputs
        self._inputs, self._usual = (trial.inputs, usual) if trial else (usual, None)

    def audit(self, replay: Replay | None = None) -> tuple[Audit, ...]:
        capture = self._capture or self.capture()
        return tuple(self._audit(capture, call, replay or self.replay) for call in capture.calls)

    def replay(
        self, call: int, inputs: Sequence[np.ndarray], overrides: Arguments | None = None, *, contiguous: bool = False
    ) -> tuple[np.ndarray, ...]:
        if (step := self._steps[call]) is None:
            raise NotEvaluable(f"{self._path.name} cannot repeat this node")
        return step.run(inputs, overrides)

    def use_inputs(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self._file = replace(self._file, stored={**self._file.stored, **weights})

    def save_weights(self, path: Path) -> None:
        raise OnnxdiffError(f"{self._path} has no checkpoint to save. Put the model that takes the weights first.")

    def _audit(self, capture: Capture, call: Call, replay: Replay) -> Audit:
        """Straight against float64: the usual first opinion, ONNX Runtime's, is the one being tested here."""
        if call.fragment is None:
            return Audit("opaque", detail=call.opaque_reason or "")
        inputs, results = ([capture.tensors[name] for name in names] for names in (call.inputs, call.outputs))
        try:
            worst = _worst(call.fragment, inputs, results)
            if worst is None or (worst.agrees and worst.vacuous <= tolerances.MOSTLY):
                return Audit("clean", worst.excess if worst else 0.0)
            drawn = well_conditioned_inputs(capture, call)
            on_random = _worst(call.fragment, drawn, replay(call.index, drawn))
        except NotEvaluable as error:
            return Audit("opaque", detail=f"The float64 reference cannot check it: {error}.")
        if on_random is None or not on_random.agrees or on_random.vacuous > tolerances.MOSTLY:
            return Audit("opaque", worst.excess, "The float64 reference cannot confirm what ONNX Runtime computes.")
        if worst.agrees:
            return Audit("clean", worst.excess)
        detail = "ONNX Runtime is right on ordinary random inputs, and departs from the float64 reference on these."
        return Audit("kernel", worst.excess, f"{detail} {worst.describe()}")


def _worst(fragment: Fragment, inputs: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> Deviation | None:
    expected = evaluate(fragment, [exact(array) for array in inputs], native=True)
    if [array.shape for array in results] != [each.value.shape for each in expected]:
        raise NotEvaluable("its results have other shapes")
    found = (deviation(exact(array), each) for array, each in zip(results, expected, strict=True))
    return max(found, key=lambda each: (not each.agrees, each.vacuous, each.excess), default=None)


def _outputs(model: onnx.ModelProto) -> dict[str, str]:
    """The graph's outputs by the paths that a live model's would have."""
    names = [value.name for value in model.graph.output]
    own = {name[len("output.") :]: name for name in names if f"{name}.".startswith("output.") and ":" not in name}
    if model.producer_name == "onnxdiff" and own:
        # Such a graph also exposes the result of every call.
        return own
    if len(names) == 1:
        return {"": names[0]}
    by_position = len(set(names)) < len(names) or any(name.isdigit() for name in names)
    return {str(position) if by_position else name: name for position, name in enumerate(names)}
