"""`--weights-a`, `--weights-b` and `--random-weights`, which come before any pipeline."""

from collections.abc import Mapping
from functools import partial

from onnxdiff.commands.options import Options
from onnxdiff.core.report import SIDES, SideName, finding_at
from onnxdiff.core.result import Result
from onnxdiff.sides.side import Side


def load_weights(sides: Mapping[SideName, Side], options: Options) -> Result:
    """Notes on the keys that a checkpoint lacks or has to spare."""
    files = {name: path for name, path in zip(SIDES, (options.weights_a, options.weights_b), strict=True) if path}
    if not (files or options.random_weights):
        return Result()
    from onnxdiff.sides import weights  # It needs onnx.

    if options.random_weights:
        sides["b"].perform(weights.draw_weights, "drawing weights")
    notes = [
        finding_at(name, None, "weights", remark)
        for name, path in reversed(files.items())  # With one model at a time, B comes first.
        for remark in sides[name].perform(partial(weights.load_checkpoint, path.absolute()), f"loading {path}")
    ]
    return Result(notes=tuple(notes))
