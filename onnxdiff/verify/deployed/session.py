"""Judge a file in the session that its user opens, where ONNX Runtime rewrites the graph and picks other kernels."""

from dataclasses import dataclass
from functools import partial
from operator import methodcaller

import numpy as np

from onnxdiff.core.arrays import is_float, largest_gap
from onnxdiff.core.claims import Witness
from onnxdiff.core.draws import seeded
from onnxdiff.core.report import SideName
from onnxdiff.reference import tolerances
from onnxdiff.reference.runtime import AS_WRITTEN, Settings
from onnxdiff.sides.onnx_side import OnnxSide
from onnxdiff.sides.side import Side
from onnxdiff.verify.deployed.rounding import RoundingError
from onnxdiff.verify.deployed.simulation import Arrays, output_error
from onnxdiff.verify.experiment import Failed, attempt

WIDE_SUMS = Settings(entries=(("session.x64quantprecision", "1"),))
"""Integer products cannot saturate with these."""


@dataclass(frozen=True)
class Expectation:
    """The outputs that any session should give, and how far from them it may be."""

    outputs: Arrays
    allowed: float
    rounds: bool = False

    def gap(self, found: Arrays) -> float:
        if self.rounds:
            return output_error(self.outputs, found)
        return max(largest_gap(self.outputs[name], found[name]) for name in found)


@dataclass(frozen=True, eq=False)
class SessionDiffers(Witness):
    side: Side
    name: SideName
    expected: Expectation
    found: float | Failed
    """The gap, or why the session gave no outputs."""

    @property
    def fault(self) -> str:
        return f"the session of {self.name} {'fails' if isinstance(self.found, Failed) else 'differs'}"


def run_file(side: Side, settings: Settings | None = None) -> Arrays:
    """Each session is a request of its own, since one may bring the worker down."""
    return side.with_file(methodcaller("run_file", settings), "running the whole file")


def expectation(side: Side, rounding: RoundingError | None, found: Arrays | Failed) -> Expectation:
    if rounding:
        allowed = tolerances.REQUANTISED * rounding.error
        if "quantised" not in rounding.formats:
            return Expectation(rounding.exact, allowed + tolerances.HALF_ROUNDING, rounds=True)
        allowed += tolerances.INTEGER_KERNEL
        # With wide sums the same kernels run, so that session is a much closer measure.
        wide = attempt(run_file, side, WIDE_SUMS)
        if not isinstance(wide, Failed):
            allowed = min(allowed, tolerances.SATURATION * output_error(rounding.exact, wide) + tolerances.HARM)
        return Expectation(rounding.exact, allowed, rounds=True)
    plain = Expectation(run_file(side, AS_WRITTEN), tolerances.VISIBLE)
    if not isinstance(found, Failed) and plain.gap(found) <= plain.allowed:
        return plain
    noise = side.with_file(partial(_noise, plain), "running the whole file")
    return Expectation(plain.outputs, max(plain.allowed, tolerances.JITTERED * noise))


def _noise(plain: Expectation, side: OnnxSide) -> float:
    """What the last bits of the inputs do to the outputs. A file that magnifies those also magnifies a fusion's."""
    feed = dict(side.feed)
    for number, (name, array) in enumerate(side.feed.items()):
        if is_float(array.dtype):
            feed[name] = np.asarray(array * (1 + tolerances.NOISE * seeded(number, array.shape)), array.dtype)
    return plain.gap(side.run_file(AS_WRITTEN, feed))
