"""Run a model with a trial's random draws, and note the Python numbers that its calls are given."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxdiff.core.converter import Converter, Operation, Tensor
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.place import Place
from onnxdiff.core.trial import Trial
from onnxdiff.recording.places import user_line
from onnxdiff.recording.trial_listener import TrialListener

_USUAL_READS = 10_000  # The inputs are the recorded ones, so no loop is expected to run away.


class SteadyRun(TrialListener):
    def __init__(self, converter: Converter, *, same_draws: bool) -> None:
        super().__init__(converter, Trial(Inputs((), {}), same_draws=same_draws), _USUAL_READS)
        self.numbers: list[tuple[Place, str, float]] = []

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        if numbers := {name: x for name, x in operation.arguments.items() if isinstance(x, float)}:
            place = Place("", operation.name, *user_line(self._converter.name, SteadyRun.__init__.__code__))
            self.numbers += [(place, name, x) for name, x in numbers.items()]
        return super().call(operation, operands, proceed)
