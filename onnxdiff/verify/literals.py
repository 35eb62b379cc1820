"""Compare what the two runs give as plain Python: text, the numbers inside objects, and the attributes that changed."""

import math
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnxdiff.core.arrays import is_float, same_values
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import Agrees, Claim, Differs, Observable, Status, Unknown, Waived, Witness
from onnxdiff.core.mode import ATTRIBUTE, OBJECT, output_name
from onnxdiff.core.place import Place
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.result import Result
from onnxdiff.reference import tolerances
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.selection import Selection


@dataclass(frozen=True, eq=False)
class LiteralsDiffer(Witness):
    models: ModelPair
    unequal: Sequence[tuple[Observable, Any, Any]]
    """With each side's value. Where only one side returns a text, the other's is None."""
    only: SideName | None = None

    @property
    def fault(self) -> str:
        return f"other values in {', '.join(about.name for about, _, _ in self.unequal)}"


def verify_literals(models: ModelPair, so_far: Result, selection: Selection) -> Iterator[Claim]:
    a, b = (models.sides[side].capture.literals for side in SIDES)
    if a is None or b is None:
        for path, value in (a or b or {}).items():
            if isinstance(value, str) and not path.startswith(ATTRIBUTE) and not selection.leaves_out_output(path):
                yield Claim((_entry(path),), Unknown("one side is a file that holds no text"))
        return
    # The other side may nest the same text in another way.
    lone = [_lone_texts(models.sides[side].capture, other) for side, other in zip(SIDES, (b, a), strict=True)]
    pairs = [(path, a[path], b[path]) for path in a if path in b and not path.endswith(OBJECT)]
    pairs += [(x, a[x], b[y]) for x, y in zip(*lone, strict=False)]
    for side, paths in zip(SIDES, lone, strict=True):
        if spare := [_entry(x) for x in paths[min(map(len, lone)) :] if not selection.leaves_out_output(x)]:
            yield Claim(tuple(spare), Differs(LiteralsDiffer(models, [(x, None, None) for x in spare], side)))
    unequal = []
    for path, x, y in pairs:
        if _is_left_out(path, selection):
            yield Claim((_entry(path),), Waived("--ignore or --only"))
        elif _same(x, y):
            yield Claim((_entry(path),), Agrees("the values are equal"))
        else:
            unequal.append((_entry(path), x, y))
    if unequal:
        about = tuple(each for each, _, _ in unequal)
        status = _status(LiteralsDiffer(models, unequal), so_far)
        yield Claim(about, status, "state" if about[0].kind == "state" else "forward")


def _status(witness: LiteralsDiffer, so_far: Result) -> Status:
    """The Python code is at fault only if the tensors that it reads are not."""
    doubt = "the values that it is made from differ, by rounding or in a part that is waived"
    affected = _reads_any_difference(witness.models, so_far)
    if affected and any(claim.differs and claim.phase == "forward" for claim in so_far.claims):
        return Unknown(doubt)  # That may well be the other faults' effect. Waiving them does not show that it is.
    ignored = any(region.result == "ignored" and region.drift != 0 for region in so_far.regions)
    if (affected and ignored) or _reads_differ(witness.models, witness.unequal):
        return Unknown(doubt, witness)
    return Differs(witness)


def _entry(path: str) -> Observable:
    if path.startswith(ATTRIBUTE):
        return Observable("state", f"the attribute {path.removeprefix(ATTRIBUTE)}")
    return Observable("output", output_name(path))


def _lone_texts(capture: Capture, other: Container[str]) -> list[str]:
    """Text inside an object is as a rule its bookkeeping, which the other side need not have."""
    texts = (path for path, value in (capture.literals or {}).items() if isinstance(value, str) and path not in other)
    return [
        path
        for path in texts
        if not path.startswith(ATTRIBUTE) and (not capture.object_around(path) or _extends_a_list(path, other))
    ]


def _extends_a_list(path: str, other: Container[str]) -> bool:
    start, _, position = path.rpartition(".")
    return position.isdigit() and f"{start}.0" in other


def _is_left_out(path: str, selection: Selection) -> bool:
    if path.startswith(ATTRIBUTE):
        return selection.leaves_out_place(Place(path.removeprefix(ATTRIBUTE), "", None, None))
    return selection.leaves_out_output(path)


def _same(a: object, b: object) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=tolerances.VISIBLE) or (math.isnan(a) and math.isnan(b))
    return a == b


def _reads_any_difference(models: ModelPair, so_far: Result) -> bool:
    """Whether a difference between tensors can have reached Python: through a value that it reads, or a shape."""
    captures = [models.sides[side].capture for side in SIDES]
    a, b = ([capture.tensors[each.value] for each in capture.readouts] for capture in captures)
    same = len(a) == len(b) and all(x.shape == y.shape and same_values(x, y) for x, y in zip(a, b, strict=True))
    return not same or any(region.drift is None for region in so_far.regions)


def _reads_differ(models: ModelPair, unequal: Sequence[tuple[Observable, Any, Any]]) -> bool:
    """Whether rounding has changed a label that Python reads, or a number where only digits differ."""
    digits = all(re.sub(r"[\d.e+-]", "", str(x)) == re.sub(r"[\d.e+-]", "", str(y)) for _, x, y in unequal)
    captures = [models.sides[side].capture for side in SIDES]
    reads = ([capture.tensors[each.value] for each in capture.readouts] for capture in captures)
    return any(
        x.shape == y.shape and (digits or not is_float(x.dtype)) and not same_values(x, y)
        for x, y in zip(*reads, strict=False)
    )
