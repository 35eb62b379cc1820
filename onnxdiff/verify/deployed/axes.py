"""Try each axis that a file declares dynamic. Tracing keeps the example's size wherever Python saw a plain number.

The trials compare the two sides' values at other lengths. These are the claims about the file alone:

1. It takes some other length. It need not take all, since a model may want a multiple of its stride.
2. Its user's session is right at that length too.
3. Where there is no other side, a batch that holds each sample twice gives each result twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxdiff.core.arrays import largest_gap
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import Agrees, Claim, Differs, Observable, Status, Unknown, Witness
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.place import Place
from onnxdiff.core.report import SideName
from onnxdiff.core.result import Result, claimed
from onnxdiff.core.trial import Trial
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference import tolerances
from onnxdiff.reference.runtime import AS_WRITTEN, Session
from onnxdiff.sides.onnx_side import OnnxSide
from onnxdiff.sides.side import Side
from onnxdiff.verify.deployed.session import run_file, verify_session
from onnxdiff.verify.deployed.simulation import Arrays
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.trials.inputs import other_lengths, resized, shapes_of

AXES = Observable("output", "the file's outputs at other lengths of its dynamic axes")
_DOING = "trying the file's dynamic axes"
_TAKING_SIZES = ("onnx.Reshape", "onnx.Split")
"""A failure in any other node may only mean that this axis has to grow together with another."""


@dataclass(frozen=True, eq=False)
class AxisFrozen(Witness):
    name: SideName
    axis: str
    length: int
    node: Place | None = None
    refusal: str | None = None
    """None where the file runs, and treats the later samples of a batch differently."""
    other_takes: bool = False

    @property
    def fault(self) -> str:
        return f"{self.axis} is frozen"


def verify_axis(
    side: Side, name: SideName, capture: Capture, inputs: Inputs, axis: str, other: Side | None, *, rounds: bool
) -> Result:
    """`other` is a side that can run on other inputs. The session of a file that `rounds` has no fixed limit."""
    places, shapes = capture.dynamic_axes[axis], shapes_of(inputs)
    length = shapes[places[0][0]][places[0][1]]
    options = [resized(inputs, each) for each in other_lengths(shapes, capture.dynamic_axes, axis)]
    feed = attempt(side.with_file, partial(_first_taken, options), _DOING)
    if isinstance(feed, Failed):
        takes = other is not None and bool(attempt(other.run_first, [Trial(each) for each in options]))
        if other is not None and not takes:
            return Result()  # The model itself has one length.
        node = attempt(side.with_file, partial(_failing_node, options[0]), _DOING) or None
        witness = AxisFrozen(name, axis, length, node, feed.reason, takes)
        certain = takes or (node is not None and node.op in _TAKING_SIZES)
        return claimed(Claim((AXES,), Differs(witness) if certain else Agrees("it may follow another axis", witness)))
    result = Result() if rounds else verify_session(side, name, attempt(run_file, side, None, feed), None, feed)
    if other is None and "batch" in axis.lower():
        alike = attempt(side.with_file, partial(_repeats_results, axis), _DOING)
        status: Status = Agrees("each sample gives one result") if alike else Differs(AxisFrozen(name, axis, length))
        result += claimed(Claim((AXES,), Unknown(alike.reason) if isinstance(alike, Failed) else status))
    return result


def _first_taken(options: Sequence[Inputs], side: OnnxSide) -> Arrays:
    session, outputs = Session(str(side.source), side.device), list(side.outputs.values())
    refusals = []
    for feed in map(side.feed_of, options):
        if not isinstance(found := attempt(session.run, feed, outputs), Failed):
            return feed
        refusals.append(found.reason)
    raise NotEvaluable(refusals[0])


def _failing_node(inputs: Inputs, side: OnnxSide) -> Place | None:
    node = side.failing_node(inputs)
    return node and side.place_of(node)


def _repeats_results(axis: str, side: OnnxSide) -> bool:
    graph = side.file.model.graph
    along = {
        value.name: position
        for value in (*graph.input, *graph.output)
        for position, dim in enumerate(value.type.tensor_type.shape.dim)
        if dim.dim_param == axis
    }

    def twice(arrays: Arrays) -> Arrays:
        return {name: np.concatenate([x, x], along[name]) if name in along else x for name, x in arrays.items()}

    expected, found = twice(side.run_file(AS_WRITTEN)), side.run_file(AS_WRITTEN, twice(side.feed))
    # A quantised file may round a value the other way, and an integer may be the sample's number.
    limit = tolerances.BEYOND_PRECISION if side.form.roundings or side.halves else tolerances.PARTED
    floats = [name for name in found if name in along and found[name].dtype.kind == "f"]
    return all(largest_gap(expected[name], found[name]) <= limit for name in floats)
