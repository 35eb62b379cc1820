"""A deployment script: the user's `call_model` around one run of a session or a predictor.

Its code before the run is one opaque call, and its code after the run another. The file's nodes stand between them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxdiff.core.arrays import same_bits
from onnxdiff.core.capture import Arguments
from onnxdiff.core.converter import Served
from onnxdiff.core.draws import seeded
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.nested import leaves
from onnxdiff.core.place import Place
from onnxdiff.errors import NotEvaluable, OnnxdiffError, short_reason
from onnxdiff.recording.failures import user_error
from onnxdiff.reference.runtime import run_session

if TYPE_CHECKING:  # A live model need not wait for it.
    from onnxdiff.storage.onnx_walk import Walk

Arrays = dict[str, np.ndarray]
_ONE_RUN = "call_model must run the model that it is given exactly once, with run()."


class _Fed(BaseException):
    """Ends the script where it runs the model. No `except Exception` of the user's catches it."""


def served_session(candidate: Any, folder: Path) -> Served | None:
    """None for anything but an ONNX Runtime session."""
    if not any(kind.__name__ == "InferenceSession" for kind in type(candidate).__mro__):
        return None
    path = Path(candidate._model_path or folder / "session.onnx").absolute()
    if not candidate._model_path:
        path.write_bytes(candidate._model_bytes)
    return Served(path, partial(run_session, candidate), partial(_SessionStandIn, candidate))


@dataclass(frozen=True)
class _SessionStandIn:
    _session: Any
    _run: Callable[[Arrays], Sequence[np.ndarray]]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        names = [each.name for each in self._session.get_outputs()]
        results = dict(zip(names, self._run(dict(input_feed)), strict=True))
        return [results[name] for name in output_names or names]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)


@dataclass(frozen=True)
class _Step:
    function: Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]

    def run(self, inputs: Sequence[np.ndarray], overrides: Arguments | None = None) -> tuple[np.ndarray, ...]:
        try:
            return tuple(self.function(inputs))
        except OnnxdiffError as error:
            raise NotEvaluable(
                f"call_model fails on these values ({short_reason(error.__cause__ or error)})"
            ) from error


@dataclass(frozen=True)
class Script:
    served: Served
    call_model: Callable[..., Any] | None
    """Without it, the inputs go straight to the file."""

    @property
    def place(self) -> Place:
        code = getattr(self.call_model, "__code__", None)
        return Place("", "numpy", code and code.co_filename, code and code.co_firstlineno)

    def feed(self, inputs: Inputs) -> Arrays:
        """What the script gives the model."""

        def stop(feed: Arrays) -> Sequence[np.ndarray]:
            raise _Fed({name: np.array(array, order="C") for name, array in feed.items()})

        try:
            self._call(inputs, stop)
        except _Fed as fed:
            return fed.args[0]
        raise OnnxdiffError(_ONE_RUN)

    def returned(self, inputs: Inputs, outputs: Sequence[np.ndarray]) -> Arrays:
        """What the script returns, by path, where the model gives these outputs."""
        runs = []

        def answer(feed: Arrays) -> Sequence[np.ndarray]:
            runs.append(feed)
            return [np.array(each) for each in outputs]

        found = {path: np.asarray(leaf) for path, leaf in leaves(self._call(inputs, answer))}
        if len(runs) != 1:
            raise OnnxdiffError(_ONE_RUN)
        if not found or any(array.dtype.kind not in "biufc" for array in found.values()):
            raise OnnxdiffError("call_model must return arrays or numbers, alone or in a tuple, list or dict.")
        return found

    def record_before(self, walk: "Walk", inputs: Inputs, feed: Arrays) -> dict[str, str]:
        """Add the inputs, and the call that makes the graph's of them. Gives the inputs' names, by path."""
        names, made = {}, dict(feed)
        for path, array in _arrays(inputs).items():
            unchanged = next((name for name, each in made.items() if same_bits(each, array)), None)
            names[path] = walk.add(unchanged or f"input:{path}", array, "input")
            made.pop(unchanged or "", None)

        def again(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            other = self.feed(_with_arrays(inputs, dict(zip(names, arrays, strict=True))))
            return [other[name] for name in made]

        if made:
            walk.add_opaque(self.place, list(names.values()), made, _Step(again))
        return names

    def record_after(
        self, walk: "Walk", inputs: Inputs, given: Mapping[str, str], outputs: list[str]
    ) -> dict[str, str]:
        """Add the call that makes the script's results of the graph's outputs. Gives their names, by path."""
        arrays = [walk.tensors[name] for name in outputs]
        results = self.returned(inputs, arrays)
        names = {path: f"returned:{path}" for path in results}
        for path, result in results.items():
            names[path] = next((x for x in outputs if same_bits(walk.tensors[x], result)), names[path])
        made = {path: result for path, result in results.items() if names[path] not in outputs}

        def again(paths: Sequence[str], operands: Sequence[np.ndarray]) -> list[np.ndarray]:
            others = dict(zip(paths, operands[len(outputs) :], strict=True))
            found = self.returned(_with_arrays(inputs, others), operands[: len(outputs)])
            if found.keys() != results.keys():
                raise OnnxdiffError("it returns another number of results")
            return [found[path] for path in made]

        def is_read(path: str) -> bool:
            """As a mask is, when the script takes the mean over the tokens."""
            array = walk.tensors[given[path]]
            try:
                found = _Step(partial(again, [path])).run([*arrays, (seeded(0, array.shape) > 0).astype(array.dtype)])
            except NotEvaluable:
                return True
            return not all(map(same_bits, found, made.values()))

        if made:
            read = list(filter(is_read, given))
            operands = [*outputs, *(given[path] for path in read)]
            walk.add_opaque(self.place, operands, {names[x]: made[x] for x in made}, _Step(partial(again, read)))
        return names

    def _call(self, inputs: Inputs, run: Callable[[Arrays], Sequence[np.ndarray]]) -> Any:
        assert self.call_model is not None
        own = inputs.map_arrays(np.array)
        try:
            return self.call_model(self.served.stand_in(run), *own.args, **own.kwargs)
        except Exception as error:
            advice = "It gets NumPy arrays, since build() returns a session or a predictor."
            raise user_error(f"call_model fails on its input ({inputs})", error, advice) from error


def _arrays(inputs: Inputs) -> Arrays:
    return {path: x for path, x in (*leaves(inputs.args), *leaves(inputs.kwargs)) if isinstance(x, np.ndarray)}


def _with_arrays(inputs: Inputs, others: Arrays) -> Inputs:
    arrays = iter((_arrays(inputs) | others).values())
    return inputs.map_arrays(lambda _: next(arrays))
