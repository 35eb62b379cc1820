"""`check --compiled`: the compiled model against the eager one.

Exposing values would change what the compiler fuses. So the untouched model is compared first, and only where it
differs are its layers compiled alone, each on the arguments that it really gets.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place, is_inside
from onnxdiff.core.report import Finding, RegionResult
from onnxdiff.core.result import COMPILED_OUTPUTS, Result, doubted, observed
from onnxdiff.core.text import listed
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.judge.devices.kernels import COMPILED
from onnxdiff.judge.single.compiled_search import LayerResult, judge_compiled_layers, judge_compiled_model
from onnxdiff.sides.side import Side


def check_compiled(side: Side, evaluator: Evaluator, backend: str | None, progress: Callable[[str], None]) -> Result:
    progress("Compiling the model")
    try:
        compiler, caveat, whole = side.perform(partial(judge_compiled_model, backend), "compiling the model")
    except NotEvaluable as error:
        compiler, caveat, whole = "the compiler", None, LayerResult("", "model", "failed", detail=str(error))
    notes = [caveat] if caveat else []
    if whole.result in ("differs", "unclear"):
        progress("Compiling its layers one by one")
        try:
            whole = replace(whole, inner=side.perform(partial(judge_compiled_layers, backend), "compiling a layer"))
        except NotEvaluable as error:
            notes.append(f"The model's layers could not be compiled one by one: {error}.")
    result = sum(_parts(evaluator.capture, compiler, whole), Result())
    result += Result(observed(COMPILED_OUTPUTS, result.findings).observations)
    result += Result(notes=tuple(Finding("unexplained", note, side="a") for note in notes))
    if whole.result in ("unclear", "failed"):
        result += doubted(
            COMPILED_OUTPUTS, Finding("unexplained", f"The compiled model was not judged: {whole.detail}.")
        )
    return result


def _parts(capture: Capture, compiler: str, judged: LayerResult) -> Iterator[Result]:
    """One region for each layer that was compiled, but for those that a layer inside them accounts for."""
    calls = [call for call in capture.calls if not judged.path or is_inside(call.place.module, judged.path)]
    place = _place(judged, calls)
    if judged.result == "agrees":
        yield Result(regions=(RegionResult((place,), (), "rounding", judged.excess),))
    elif judged.result != "differs":
        # A layer that only hands its argument on gives a compiler nothing to do.
        if calls or not judged.path:
            yield Result(regions=(RegionResult((place,), (), "not judged", reason=judged.detail),))
    elif not any(map(_holds_fault, judged.inner)):
        finding = _finding(compiler, judged, place, calls)
        yield Result(regions=(RegionResult((place,), (), "kernel", judged.excess),), findings=(finding,))
    for inner in judged.inner:
        yield from _parts(capture, compiler, inner)


def _holds_fault(judged: LayerResult) -> bool:
    return judged.result == "differs" or any(map(_holds_fault, judged.inner))


def _place(judged: LayerResult, calls: list[Call]) -> Place:
    """A layer of one call is that call. Any other stands at the line of its first."""
    if len(calls) == 1 and calls[0].place.module == judged.path:
        return calls[0].place
    first = next((call for call in calls if call.place.module == judged.path), calls[0] if calls else None)
    return Place(judged.path, judged.layer, *((first.place.file, first.place.line) if first else (None, None)))


def _finding(compiler: str, judged: LayerResult, place: Place, calls: list[Call]) -> Finding:
    message = f"Under {compiler}, {judged.layer} gives another result than eagerly, by more than rounding allows."
    if judged.inner:
        message += " None of its layers is found to differ when compiled alone, which leaves its own calls and fusion."
    own = list(dict.fromkeys(short_name(call.place.op) for call in calls if call.place.module == judged.path))
    return Finding(
        "kernel",
        message,
        place,
        side="a",
        fix="Leave this layer out of compilation or try another version, and report the bug to the compiler's makers.",
        evidence=judged.detail + (f"\nIts own calls: {listed(own, 8)}." if own and len(calls) > 1 else ""),
        kind=f"{COMPILED} {judged.layer}",
        region=0,
    )
