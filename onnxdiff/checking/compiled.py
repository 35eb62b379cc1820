"""`check --compiled`: the compiled model against the eager one.

Exposing values would change what the compiler fuses. So the untouched model is compared first, and only where it
differs are its layers compiled alone, each on the arguments that it really gets.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from onnxdiff.acceptance.waiving import DOUBT
from onnxdiff.audit.audited import Audited
from onnxdiff.capture.records import Call, Capture, Place
from onnxdiff.checking.compiled_search import Ruling, rule_on_layers, rule_on_model
from onnxdiff.checking.part import Part
from onnxdiff.devices.kernels import COMPILED
from onnxdiff.errors import NotEvaluable
from onnxdiff.match.weights import is_inside
from onnxdiff.report.model import Finding, RegionResult
from onnxdiff.sides.side import Side
from onnxdiff.vocabulary.operations import short_name

_MOST_CALLS = 8


def check_compiled(side: Side, audited: Audited, backend: str | None, progress: Callable[[str], None]) -> Part:
    progress("Compiling the model")
    try:
        compiler, caveat, whole = side.perform(partial(rule_on_model, backend), "compiling the model")
    except NotEvaluable as error:
        compiler, caveat, whole = "the compiler", None, Ruling("", "model", "failed", detail=str(error))
    notes = [caveat] if caveat else []
    if whole.result in ("differs", "unclear"):
        progress("Compiling its layers one by one")
        try:
            whole = replace(whole, inner=side.perform(partial(rule_on_layers, backend), "compiling a layer"))
        except NotEvaluable as error:
            notes.append(f"The model's layers could not be compiled one by one: {error}.")
    part = Part(notes=tuple(Finding("unexplained", note, side="a") for note in notes))
    if whole.result in ("unclear", "failed"):
        part += Part(notes=(Finding("unexplained", f"The compiled model was not judged: {whole.detail}.", kind=DOUBT),))
    return sum(_parts(audited.capture, compiler, whole), part)


def _parts(capture: Capture, compiler: str, ruling: Ruling) -> Iterator[Part]:
    """One region for each layer that was compiled, but for those that a layer inside them accounts for."""
    calls = [call for call in capture.calls if not ruling.path or is_inside(call.place.module, ruling.path)]
    place = _place(ruling, calls)
    if ruling.result == "agrees":
        yield Part((RegionResult((place,), (), "rounding", ruling.excess),))
    elif ruling.result != "differs":
        # A layer that only hands its argument on gives a compiler nothing to do.
        if calls or not ruling.path:
            yield Part((RegionResult((place,), (), "not judged", reason=ruling.detail),))
    elif not any(map(_holds_fault, ruling.inner)):
        finding = _finding(compiler, ruling, place, calls)
        yield Part((RegionResult((place,), (), "kernel", ruling.excess),), (finding,))
    for inner in ruling.inner:
        yield from _parts(capture, compiler, inner)


def _holds_fault(ruling: Ruling) -> bool:
    return ruling.result == "differs" or any(map(_holds_fault, ruling.inner))


def _place(ruling: Ruling, calls: list[Call]) -> Place:
    """A layer of one call is that call. Any other stands at the line of its first."""
    if len(calls) == 1 and calls[0].place.module == ruling.path:
        return calls[0].place
    first = next((call for call in calls if call.place.module == ruling.path), calls[0] if calls else None)
    return Place(ruling.path, ruling.layer, *((first.place.file, first.place.line) if first else (None, None)))


def _finding(compiler: str, ruling: Ruling, place: Place, calls: list[Call]) -> Finding:
    message = f"Under {compiler}, {ruling.layer} gives another result than eagerly, by more than rounding allows."
    if ruling.inner:
        message += " None of its layers is found to differ when compiled alone, which leaves its own calls and fusion."
    own = list(dict.fromkeys(short_name(call.place.op) for call in calls if call.place.module == ruling.path))
    listed = ", ".join(own[:_MOST_CALLS]) + ", ..." * (len(own) > _MOST_CALLS)
    return Finding(
        "kernel",
        message,
        place,
        side="a",
        fix="Leave this layer out of compilation or try another version, and report the bug to the compiler's makers.",
        evidence=ruling.detail + (f"\nIts own calls: {listed}." if own and len(calls) > 1 else ""),
        kind=f"{COMPILED} {ruling.layer}",
        region=0,
    )
