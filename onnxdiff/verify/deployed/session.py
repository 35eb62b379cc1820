"""Judge a file in the session that its user opens, where ONNX Runtime rewrites the graph and picks other kernels."""

from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller

import numpy as np

from onnxdiff.core.arrays import is_float, largest_gap
from onnxdiff.core.claims import Agrees, Claim, Differs, Observable, Witness
from onnxdiff.core.draws import seeded
from onnxdiff.core.report import SideName
from onnxdiff.core.result import Result, claimed, unknown
from onnxdiff.reference import tolerances
from onnxdiff.reference.runtime import AS_WRITTEN, Settings
from onnxdiff.sides.onnx_side import OnnxSide
from onnxdiff.sides.side import Side
from onnxdiff.verify.deployed.rounding import RoundingError
from onnxdiff.verify.deployed.simulation import Arrays, output_error
from onnxdiff.verify.experiment import Failed, attempt

SESSION = Observable("output", "the file's outputs in its user's session")
WIDE_SUMS = Settings(entries=(("session.x64quantprecision", "1"),))
"""Integer products cannot saturate with these."""


@dataclass(frozen=True)
class Expectation:
    """The outputs that any session should give, and how far from them it may be."""

    outputs: Arrays
    allowed: float
    rounds: bool = False
    feed: Arrays | None = None
    """The graph's inputs, where those are not the given ones."""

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


def run_file(side: Side, settings: Settings | None = None, feed: Arrays | None = None) -> Arrays:
    """Each session is a request of its own, since one may bring the worker down."""
    return side.with_file(methodcaller("run_file", settings, feed), "running the whole file")


def verify_session(
    side: Side, name: SideName, found: Arrays | Failed, rounding: RoundingError | None, feed: Arrays | None = None
) -> Result:
    """`found` is what the user's session gives."""
    expected = attempt(_expectation, side, rounding, found, feed)
    if isinstance(expected, Failed):
        return unknown(SESSION, f"The file's nodes run, but not the whole file. {expected.reason}")
    gap = found if isinstance(found, Failed) else expected.gap(found)
    if isinstance(gap, Failed) or gap > expected.allowed:
        return claimed(Claim((SESSION,), Differs(SessionDiffers(side, name, expected, gap))))
    if gap > tolerances.LOST and not (rounding and rounding.damage):
        return unknown(SESSION, "Rounding alone changes the file's outputs too much to judge its session.")
    return claimed(Claim((SESSION,), Agrees("it gives what the nodes give")))


def _expectation(
    side: Side, rounding: RoundingError | None, found: Arrays | Failed, feed: Arrays | None
) -> Expectation:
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
    plain = Expectation(run_file(side, AS_WRITTEN, feed), tolerances.VISIBLE, feed=feed)
    if not isinstance(found, Failed) and plain.gap(found) <= plain.allowed:
        return plain
    noise = side.with_file(partial(_noise, plain), "running the whole file")
    return replace(plain, allowed=max(plain.allowed, tolerances.JITTERED * noise))


def _noise(plain: Expectation, side: OnnxSide) -> float:
    """What the last bits of the inputs do to the outputs. A file that magnifies those also magnifies a fusion's."""
    feed = dict(plain.feed or side.feed)
    for number, (name, array) in enumerate(list(feed.items())):
        if is_float(array.dtype):
            feed[name] = np.asarray(array * (1 + tolerances.NOISE * seeded(number, array.shape)), array.dtype)
    return plain.gap(side.run_file(AS_WRITTEN, feed))
