"""Paddle Inference's predictors, as a deployment script uses them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from onnxdiff.converter import NotEvaluable, OnnxdiffError, Served, short_reason
from onnxdiff_paddle.patches import replaced

_programs: dict[int, str] = {}
"""By the identity of a predictor, which does not tell where it came from."""


@contextmanager
def noting_programs() -> Iterator[None]:
    create = paddle.inference.create_predictor

    def noted(config: Any) -> Any:
        program = config.prog_file()
        predictor = create(config)
        _programs[id(predictor)] = program
        return predictor

    with replaced(paddle.inference, "create_predictor", noted):
        yield


def served(candidate: object) -> Served | None:
    if not isinstance(candidate, paddle.inference.Predictor):
        return None
    if not _programs.get(id(candidate)):
        raise OnnxdiffError("Make the predictor with create_predictor(Config(program_file, weights_file)).")
    return Served(Path(_programs[id(candidate)]).absolute(), partial(_run, candidate), partial(_StandIn, candidate))


def _run(predictor: Any, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    try:
        for name, array in feed.items():
            predictor.get_input_handle(name).copy_from_cpu(np.array(array, order="C"))
        predictor.run()
        return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]
    except Exception as error:  # Paddle raises several built-in types.
        raise NotEvaluable(f"The predictor fails: {short_reason(error)}") from error


class _Handle:
    def __init__(self, arrays: dict[str, np.ndarray], name: str) -> None:
        self._arrays, self._name = arrays, name

    def reshape(self, shape: Sequence[int]) -> None:
        """The array that is copied in has its shape."""

    def shape(self) -> list[int]:
        return list(self._arrays[self._name].shape)

    def copy_from_cpu(self, data: np.ndarray) -> None:
        self._arrays[self._name] = np.array(data)

    def copy_to_cpu(self) -> np.ndarray:
        return self._arrays[self._name]


class _StandIn:
    def __init__(self, predictor: Any, run: Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]) -> None:
        self._predictor, self._run = predictor, run
        self._inputs: dict[str, np.ndarray] = {}
        self._outputs: dict[str, np.ndarray] = {}

    def get_input_handle(self, name: str) -> _Handle:
        return _Handle(self._inputs, name)

    def get_output_handle(self, name: str) -> _Handle:
        return _Handle(self._outputs, name)

    def run(self, inputs: Sequence[paddle.Tensor] = ()) -> list[paddle.Tensor]:
        self._inputs.update(zip(self._predictor.get_input_names(), map(np.array, inputs), strict=False))
        results = self._run(self._inputs)
        self._outputs.update(zip(self._predictor.get_output_names(), results, strict=True))
        return [paddle.to_tensor(each) for each in results]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._predictor, name)
