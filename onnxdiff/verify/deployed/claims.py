"""The claims about an exported file beyond its nodes: its roundings, and the session that its user opens."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import Agrees, Claim, Differs, Observable, Status, Waived, Witness
from onnxdiff.core.report import SideName
from onnxdiff.core.result import Result, claimed, unknown
from onnxdiff.sides.side import Side
from onnxdiff.verify.deployed.rounding import Damage, RoundingError, measure_rounding
from onnxdiff.verify.deployed.session import SESSION, run_file, verify_session
from onnxdiff.verify.deployed.simulation import Arrays
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.selection import Selection

ROUNDED = Observable("output", "the file's outputs under its quantisation or float16")


@dataclass(frozen=True, eq=False)
class FileRounds(Witness):
    name: SideName
    rounding: RoundingError
    damage: Damage | None = None

    @property
    def fault(self) -> str:
        return f"{self.damage.tensor} {self.damage.kind}" if self.damage else "rounds"


def is_deployed(capture: Capture, side: Side) -> bool:
    """Whether ONNX Runtime runs this side for its user. A saved program runs in its own framework."""
    environment = capture.environment
    return side.replays and environment["framework"] == "onnxruntime" and "program" not in environment


def verify_deployed(side: Side, name: SideName, capture: Capture, selection: Selection) -> tuple[Result, Arrays]:
    """The claims, and the outputs of the user's session by name, if it gives any."""
    found = attempt(run_file, side)
    outputs = {} if isinstance(found, Failed) else found
    # Two runs of a file that draws differ anyway, so all that can be asked is that it runs.
    draws = any(call.random for call in capture.calls)
    if draws and outputs:
        return unknown(SESSION, "The file draws random numbers, so its optimised session was only seen to run."), {}
    rounding = None if draws else attempt(side.with_file, measure_rounding, "measuring the file's rounding")
    if isinstance(rounding, Failed):
        return unknown(ROUNDED, f"The file's quantisation or float16 was not judged: {rounding.reason}"), outputs
    result = claimed(*(Claim((ROUNDED,), status) for status in _of_rounding(name, rounding, selection)))
    return result + verify_session(side, name, found, rounding), outputs


def _of_rounding(name: SideName, rounding: RoundingError | None, selection: Selection) -> Iterator[Status]:
    if rounding and not rounding.damage:
        yield Agrees("each error is within its tensor's own step", FileRounds(name, rounding))
    for damage in rounding.damage if rounding else ():
        assert rounding is not None
        ignored = selection.leaves_out_place(damage.layer.place)
        yield Waived("--ignore or --only") if ignored else Differs(FileRounds(name, rounding, damage))
