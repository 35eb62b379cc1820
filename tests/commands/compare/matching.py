"""Two recorded and matched models, for the unit tests of `match/` and `verify/`."""

from contextlib import contextmanager

from onnxdiff.core.graph import Graph
from onnxdiff.core.inputs import Inputs
from onnxdiff.match.outputs import pair_outputs
from onnxdiff.match.walk import find_regions
from onnxdiff.match.weights import pair_weights
from onnxdiff.sides.auditing import audited
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.subject import subject
from onnxdiff.verify.model_pair import ModelPair


@contextmanager
def matched(a, b, *inputs):
    with open_sides({"a": subject(a, None), "b": subject(b, None)}, Inputs(inputs, {})) as opened:
        sides = [audited(side, side.capture()) for side in opened]
        outputs = pair_outputs(*(side.capture for side in sides))
        graphs = [Graph(side.capture, side.capture.outputs.values()) for side in sides]
        pairing = pair_weights(*graphs)
        regions = find_regions(*graphs, tuple(sides), pairing, outputs)
        yield ModelPair(
            dict(zip("ab", sides, strict=True)), dict(zip("ab", graphs, strict=True)), regions, pairing.pairs, outputs
        )
