"""Turn a side that has run into an evaluator, with the abilities that the side states."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import Any

from onnxdiff.core.audit import Audit, AuditsOnDemand
from onnxdiff.core.capture import Capture
from onnxdiff.core.place import Place
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.audit import audit_call
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.sides.side import Side


def narrow(side: Side, exported: Sequence[str]) -> None:
    """Before a capture that is to be audited on demand. With patterns, only the calls around those are exported."""
    with suppress(NotEvaluable):  # Only a live model has exports.
        side.perform(methodcaller("narrow", exported), "taking --only")


def allow_raising(side: Side) -> None:
    """Before the captures of a port. One that raises is then captured up to there, with its `failure`."""
    with suppress(NotEvaluable):  # A file that fails has no calls to show.
        side.perform(methodcaller("allow_raising"), "getting ready")


def audited(side: Side, capture: Capture, *, on_demand: bool = False) -> Evaluator:
    def audit(index: int) -> Audit:
        try:
            return side.perform(partial(_audit, index, capture.calls[index].place), "auditing a call")
        except NotEvaluable as error:
            return Audit("opaque", detail=str(error))

    audits: Sequence[Audit] = AuditsOnDemand(audit, len(capture.calls)) if on_demand and side.live else side.audit()
    replay, differentiate = side.replay if side.replays else None, side.differentiate if side.live else None
    return Evaluator(capture, audits, replay, differentiate, side.live)


def _audit(index: int, place: Place, side: Any) -> Audit:
    capture = side.recording.capture
    if [call.place for call in capture.calls[index : index + 1]] != [place]:
        raise NotEvaluable("in a new worker the model made other calls")
    return audit_call(capture, capture.calls[index], side.replay)
