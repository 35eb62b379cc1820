"""Compare what the two runs give as plain Python: text, the numbers inside objects, and the attributes that changed."""

import math
import re
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from onnxdiff.core.arrays import is_float, same_values
from onnxdiff.core.capture import Capture
from onnxdiff.core.mode import ATTRIBUTE, OBJECT, output_name
from onnxdiff.core.place import Place
from onnxdiff.core.report import SIDES, Finding, Observation, Phase
from onnxdiff.core.result import Result, observed
from onnxdiff.core.text import cut, listed
from onnxdiff.judge.model_pair import ModelPair
from onnxdiff.judge.selection import Selection
from onnxdiff.reference import tolerances


def judge_literals(models: ModelPair, so_far: Result, selection: Selection) -> Result:
    a, b = (models.sides[side].capture.literals for side in SIDES)
    if a is None or b is None:
        paths = [
            path for path, value in (a or b or {}).items() if isinstance(value, str) and not path.startswith(ATTRIBUTE)
        ]
        doubt = "one side is a file that holds no text"
        return sum(
            (observed(_entry(path), doubt=doubt) for path in paths if not selection.leaves_out_output(path)), Result()
        )
    # The other side may nest the same text in another way.
    lone = [_lone_texts(models.sides[side].capture, other) for side, other in zip(SIDES, (b, a), strict=True)]
    pairs = [
        *((path, a[path], b[path]) for path in a if path in b and not path.endswith(OBJECT)),
        *((x, a.get(x), b.get(y)) for x, y in zip(*lone, strict=False)),
    ]
    result, unequal = Result(), []
    for side, paths in zip(SIDES, lone, strict=True):
        if spare := [x for x in paths[min(map(len, lone)) :] if not selection.leaves_out_output(x)]:
            message = f"Only {models.name(side)} returns the text {listed([*map(output_name, spare)], 4)}."
            fix = f"Return the same values on both sides, or pass --ignore {output_name(spare[0])}."
            result += observed(_entry(spare[0]), [Finding("definition", message, fix=fix)])
    for path, x, y in pairs:
        if _is_left_out(path, selection):
            result += Result((replace(_entry(path), status="waived"),))
        elif _same(x, y):
            result += observed(_entry(path))
        else:
            unequal.append((path, x, y))
    if not unequal:
        return result
    (path, x, y), names = unequal[0], listed([_entry(path).name for path, *_ in unequal], 4)
    own, other = (f"{models.name(side)} has {cut(repr(value), 80)}" for side, value in zip(SIDES, (x, y), strict=True))
    message = f"The two sides differ in {names}: {own} where {other}."
    entries = tuple(replace(_entry(path), status="differs") for path, *_ in unequal)
    doubt = "the values that it is made from differ, by rounding or in a part that is waived"
    affected = _reads_any_difference(models, so_far)
    if affected and any(finding.phase == "forward" for finding in so_far.findings):
        # That may well be the findings' effect. Waiving them does not show that it is.
        return result + Result(tuple(replace(entry, doubt=doubt) for entry in entries))
    ignored = any(region.result == "ignored" and region.drift != 0 for region in so_far.regions)
    if (affected and ignored) or _reads_differ(models, unequal):
        return result + observed(_entry(path), doubt=doubt) + Result(notes=(Finding("unexplained", message),))
    fix = "Compare the Python code that makes it. The tensors that it reads agree."
    phase: Phase = "state" if path.startswith(ATTRIBUTE) else "forward"
    return result + Result(entries, (Finding("definition", message, phase=phase, fix=fix),))


def _entry(path: str) -> Observation:
    if path.startswith(ATTRIBUTE):
        return Observation("state", f"the attribute {path.removeprefix(ATTRIBUTE)}")
    return Observation("output", output_name(path))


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


def _reads_differ(models: ModelPair, unequal: Sequence[tuple[str, Any, Any]]) -> bool:
    """Whether rounding has changed a label that Python reads, or a number where only digits differ."""
    digits = all(re.sub(r"[\d.e+-]", "", str(x)) == re.sub(r"[\d.e+-]", "", str(y)) for _, x, y in unequal)
    captures = [models.sides[side].capture for side in SIDES]
    reads = ([capture.tensors[each.value] for each in capture.readouts] for capture in captures)
    return any(
        x.shape == y.shape and (digits or not is_float(x.dtype)) and not same_values(x, y)
        for x, y in zip(*reads, strict=False)
    )
