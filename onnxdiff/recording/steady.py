"""Run a model with its dropout off, and note the Python numbers that its calls are given."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxdiff.core.converter import Converter, Operation, Tensor
from onnxdiff.core.place import Place
from onnxdiff.core.program import dropout_rates
from onnxdiff.recording.places import user_line
from onnxdiff.recording.rerun import BaseListener


class SteadyRun(BaseListener):
    def __init__(self, converter: Converter) -> None:
        self._converter = converter
        self.numbers: list[tuple[Place, str, float]] = []

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        with self.paused():
            place = Place("", operation.name, *user_line(self._converter.name, SteadyRun.__init__.__code__))
            self.numbers += [(place, name, x) for name, x in operation.arguments.items() if isinstance(x, float)]
            active = operation.arguments.get("training", operation.arguments.get("train")) is not False
            rates = [name for name in dropout_rates(operation.name, operation.arguments) if operation.arguments[name]]
            return operation.run(operands, dict.fromkeys(rates, 0.0)) if rates and active else proceed()
