"""Turn a side that has run into an evaluator, with the abilities that the side states."""

from onnxdiff.core.capture import Capture
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.sides.side import Side


def audited(side: Side, capture: Capture) -> Evaluator:
    replay, differentiate = side.replay if side.replays else None, side.differentiate if side.live else None
    return Evaluator(capture, side.audit(), replay, differentiate, side.live)
