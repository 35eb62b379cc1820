"""A difference that the outputs do not show: later calls cancel it, or it needs another input."""

from onnxdiff.core.report import SIDES
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.definitions import call_names, differing_arguments
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.verify.alignment import AlignedCalls, align_calls, place_of
from onnxdiff.verify.latent import Latent
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.trials.respellings import Respelled
from onnxdiff.verify.witnesses import Cancelled


def recognise(context: Context[Cancelled | Latent | Respelled]) -> Explanation | None:
    witness = context.witness
    aligned = align_calls(witness.models, witness.region)
    a, b = map(place_of, aligned.suspects())
    if isinstance(witness, Cancelled):
        message = "The two sides differ here, but the calls after it cancel the difference, on fresh inputs too."
        return Explanation(message, a, b, kind="cancelled")
    if isinstance(witness, Respelled):
        message = "The two sides differ here, and the whole models agree on every trial: two spellings of one thing."
        return Explanation(message, a, b, kind="respelled")
    showing = f", but values of about {witness.scale:g} do" if witness.scale else ""
    message = f"{_contrast(witness.models, aligned)} This input does not show it{showing}."
    return Explanation(message, a, b, kind=message)


def _contrast(models: ModelPair, aligned: AlignedCalls) -> str:
    if aligned.same_spelling:
        return differing_arguments(models, aligned.differing[0])
    a, b = (call_names(aligned.unmatched(side)) for side in SIDES)
    if a and b:
        return f"The definitions differ: {models.name('a')} calls {a} where {models.name('b')} calls {b}."
    return f"Only {models.name('a' if a else 'b')} calls {a or b} here."
