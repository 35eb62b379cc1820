"""`check --compiled`: the compiled model against the eager one.

Exposing values would change what the compiler fuses. So the untouched model is compared first, and only where it
differs are its layers compiled alone, each on the arguments that it really gets.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.claims import COMPILED_OUTPUTS, Agrees, Claim, Differs, Witness
from onnxdiff.core.place import Place, is_inside
from onnxdiff.core.report import Finding, RegionResult
from onnxdiff.core.result import Result, unknown
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.sides.side import Side
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.single.compiled_search import LayerResult, judge_compiled_layers, judge_compiled_model


@dataclass(frozen=True, eq=False)
class CompiledDiffers(Witness):
    compiler: str
    judged: LayerResult
    place: Place
    calls: Sequence[Call]

    @property
    def fault(self) -> str:
        return "other results when compiled"

    @property
    def size(self) -> float | None:
        return self.judged.excess


def check_compiled(side: Side, evaluator: Evaluator, backend: str | None, progress: Callable[[str], None]) -> Result:
    progress("Compiling the model")
    found = attempt(side.perform, partial(judge_compiled_model, backend), "compiling the model")
    if isinstance(found, Failed):
        found = "the compiler", None, LayerResult("", "model", "failed", detail=found.reason)
    compiler, caveat, whole = found
    notes = [caveat] if caveat else []
    if whole.result in ("differs", "unclear"):
        progress("Compiling its layers one by one")
        inner = attempt(side.perform, partial(judge_compiled_layers, backend), "compiling a layer")
        if isinstance(inner, Failed):
            notes.append(f"The model's layers could not be compiled one by one: {inner.reason}.")
        else:
            whole = replace(whole, inner=inner)
    result = sum(_parts(evaluator.capture, compiler, whole), Result())
    result += Result(notes=tuple(Finding("unexplained", note, side="a") for note in notes))
    if whole.result in ("unclear", "failed"):
        result += unknown(COMPILED_OUTPUTS, f"The compiled model was not judged: {whole.detail}.")
    return result


def _parts(capture: Capture, compiler: str, judged: LayerResult) -> Iterator[Result]:
    """One region for each layer that was compiled, but for those that a layer inside them accounts for."""
    calls = [call for call in capture.calls if not judged.path or is_inside(call.place.module, judged.path)]
    place = _place(judged, calls)
    if judged.result == "agrees":
        claim = Claim((COMPILED_OUTPUTS,), Agrees("it gives what the eager layer gives"), region=0)
        yield Result((claim,), regions=(RegionResult((place,), (), "rounding", judged.excess),))
    elif judged.result != "differs":
        # A layer that only hands its argument on gives a compiler nothing to do.
        if calls or not judged.path:
            yield Result(regions=(RegionResult((place,), (), "not judged", reason=judged.detail),))
    elif not any(map(_holds_fault, judged.inner)):
        claim = Claim((COMPILED_OUTPUTS,), Differs(CompiledDiffers(compiler, judged, place, calls)), region=0)
        yield Result((claim,), regions=(RegionResult((place,), (), "rounding", judged.excess),))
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
