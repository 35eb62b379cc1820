"""What a cause gives."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from onnxdiff.core.edits import Edit
from onnxdiff.core.place import Place
from onnxdiff.core.report import Cause, SideName


@dataclass(frozen=True)
class Explanation:
    """A finding's words and places. `diagnosis.py` adds what the claim and its witness say."""

    message: str
    a: Place | None = None
    b: Place | None = None
    _: KW_ONLY
    cause: Cause = "definition"
    side: SideName | None = None
    fix: str | None = None
    verified: bool = False
    evidence: str | None = None
    """For a region, its divergence's unless this is given."""
    kind: str | None = None
    rule: str | None = None
    table: Literal["other base", "other values"] | None = None
    """For a position table that differs."""
    blamed: tuple[SideName, int] | None = None
    """For a gradient, the call at fault."""
    edits: tuple[Edit, ...] = ()
    """The fix as data, for `--patch`. Those that a region's own calls suggest are added to these."""

    def at(self, side: SideName) -> Place | None:
        return self.a if side == "a" else self.b


def on_one_side(side: SideName, place: Place | None, message: str, **more: Any) -> Explanation:
    """An explanation that has a place on one side only, and is that side's."""
    a, b = (place, None) if side == "a" else (None, place)
    return Explanation(message, a, b, side=side, **more)
