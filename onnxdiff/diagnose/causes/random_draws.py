"""The two sides draw random numbers at other rates, in other shapes or from other distributions."""

from onnxdiff.core.edits import SetArguments
from onnxdiff.core.operations import short_name
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.definitions import call_names
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.exports import for_export
from onnxdiff.verify.alignment import align_calls, place_of
from onnxdiff.verify.witnesses import DrawsDiffer


def recognise(context: Context[DrawsDiffer]) -> Explanation | None:
    witness = context.witness
    message, fix = _words(witness)
    places = (place_of(witness.calls[side]) for side in SIDES)
    found = Explanation(sentence(message), *places, fix=fix, kind=message, edits=_edits(witness))
    return for_export(witness.models, align_calls(witness.models, witness.region), None, found)


def _edits(witness: DrawsDiffer) -> tuple[SetArguments, ...]:
    call = witness.calls["a"]
    if witness.aspect != "one side drops" or not call or (active := call.arguments.get("training")) is None:
        return ()
    return (SetArguments(call.place, {"training": active}, {"training": not active}),)


def _words(witness: DrawsDiffer) -> tuple[str, str]:
    a, b = (witness.models.name(side) for side in SIDES)
    x, y = (witness.figures.get(side, ()) for side in SIDES)
    side: SideName = "a" if "a" in witness.figures else "b"
    only, figure, call = witness.models.name(side), witness.figures.get(side, ()), witness.calls[side]
    match witness.aspect:
        case "one side drops":
            name = short_name(call.place.op) if call else "dropout"
            return (
                f"Only {only} drops values at random here: its {name} is active, at a rate of {figure:g}.",
                "Check the rate and the mode on both sides. A functional dropout needs training=self.training.",
            )
        case "dropout rate":
            return f"{a} drops values at a rate of {x:g}, and {b} at {y:g}.", "Use the same rate."
        case "dropout scale":
            return (
                f"{a}'s dropout scales what it keeps by {x:.4g}, and {b}'s by {y:.4g}.",
                "Pass mode='upscale_in_train' to Paddle's dropout.",
            )
        case "shared along axes":
            return (
                f"The masks differ in shape: only {only}'s dropout draws once for all positions along axes {figure}.",
                "Drop single elements on both sides, or whole channels on both.",
            )
        case "one side draws":
            return (
                f"Only {only} draws random numbers here, in {call_names(figure)}.",
                "Draw on both sides, or on neither.",
            )
        case "distribution":
            return (
                f"The draws follow different distributions: {x[0]} values of mean {x[1]:.3g} and deviation "
                f"{x[2]:.3g}, against {y[0]} of mean {y[1]:.3g} and deviation {y[2]:.3g}.",
                "Draw from the same distribution on both sides.",
            )
        case "mask shape":
            return (
                f"The random masks differ in shape: {a} draws {list(x)}, and {b} {list(y)}.",
                "Draw once for each sample on both sides, or once for each element on both.",
            )
        case "use of the mask":
            return (
                "Given the same random mask, the two sides compute other results.",
                "Scale what is kept alike, as a rule by 1 / (1 - rate), and mask the same axis.",
            )
        case "use of the draws":
            return (
                "Given the same random numbers, the two sides compute other results: the noise has another "
                "distribution, or is used in another way.",
                "Draw from the same distribution on both sides, and scale the noise alike.",
            )
        case "mask rate":
            return (
                f"The random masks have other rates: an outcome of chance {x:.4g} in {a} has {y:.4g} in {b}.",
                "Use the same rate, and keep 1 - rate.",
            )
