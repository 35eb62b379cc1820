"""How a model is run, beyond one forward pass in eval mode."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from onnxdiff.errors import OnnxdiffError

LABEL = "<label>"
"""The keyword under which the label travels with the inputs. The loss gets it, and the model does not."""
LOSS = "<loss>"
"""The loss's path among a capture's outputs."""
ATTRIBUTE = "<attribute>"
"""Starts the path of an attribute among a capture's literals, and the operation of a readout that is one."""
OBJECT = "<object>"
"""Ends the path of a literal that marks where the result holds an object other than a container."""
READ = "<read>"
"""Starts the path of a value that Python reads, among the compared values."""
OPERAND = "<operand>"
"""Starts the path of an operand of the call that raised, among the compared values."""


@dataclass(frozen=True)
class Mode:
    train: bool = False
    backward: bool = False
    steps: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.steps, int) or self.steps < 0:
            raise OnnxdiffError(f"Cannot take {self.steps!r} steps. Give a whole number, 0 or more.")

    @property
    def differentiates(self) -> bool:
        return self.backward or self.steps > 0


@dataclass(frozen=True)
class Recipe:
    """What a model file offers beside `build()`."""

    loss: Callable[[Any, Any], Any] | None = None
    optimizer: Callable[[Any], Any] | None = None
    call_model: Callable[..., Any] | None = None
    """Takes the model and the inputs, and is called in place of the model."""

    def for_run(self, mode: Mode, *, has_label: bool) -> "Recipe":
        """The parts that this run uses. A loss is left out unless there is a label or gradients are asked for."""
        if has_label and self.loss is None:
            raise OnnxdiffError("A label needs a loss. Add loss(output, label) to the model file, or pass loss=.")
        if mode.steps and self.optimizer is None:
            raise OnnxdiffError("Steps need an optimizer. Add optimizer(model) to the model file, or pass optimizer=.")
        return replace(self, loss=self.loss if has_label or mode.differentiates else None)


EVAL_ONLY = Mode()
NO_RECIPE = Recipe()


def output_name(path: str) -> str:
    if path.startswith(READ + ATTRIBUTE):
        return f"the attribute {path.removeprefix(READ + ATTRIBUTE)}"
    if path.startswith(READ):
        return f"the value that Python reads at {path.removeprefix(READ)}"
    if path.startswith(OPERAND):
        return f"operand {path.removeprefix(OPERAND)} of the call that raises"
    return "loss" if path == LOSS else f"output.{path}" if path else "output"
