"""What quantisation or float16 does to a file's outputs, and which nodes to keep in float."""

from onnxdiff.core.text import counted, sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation, on_one_side
from onnxdiff.verify.deployed.claims import FileRounds
from onnxdiff.verify.deployed.rounding import Damage, RoundingError

# The plain function of that name leaves casts to float16 between two such nodes, where a value overflows again.
_LISTS = {
    "quantised": "nodes_to_exclude={} to the quantiser",
    "float16": "node_block_list={} to ONNX Runtime's OnnxModel.convert_float_to_float16",
}
_MOST_RANKED = 3
_WORTH_A_FIX = 1e-3


def recognise(context: Context[FileRounds]) -> Explanation | None:
    side, rounding = context.witness.name, context.witness.rounding
    helps = bool(rounding.kept) and all(rounding.kept) and rounding.error_if_kept < rounding.error
    if context.witness.damage is None:
        what = " and ".join("is quantised" if x == "quantised" else "computes in float16" for x in rounding.formats)
        message = f"The file {what}. On this input that moves its outputs by {_percent(rounding.error)} of their size."
        helps = helps and rounding.error > _WORTH_A_FIX
        fix = f"For less error, pass {_keep(rounding)}" if helps else None
        return on_one_side(side, None, message, cause="rounding", evidence=_ranking(rounding), fix=fix, verified=helps)
    # What follows a clipped tensor is mostly clipped too, so all of one kind are shown at the first.
    alike = [each for each in rounding.damage if each.kind == context.witness.damage.kind]
    message, advice = _words(alike[0], rounding)
    if len(alike) > 1:
        message += f" The same holds for {counted(len(alike) - 1, 'later tensor')}."
    fix = f"Pass {_keep(rounding)} {advice}" if helps else advice
    place, evidence = alike[0].layer.place, _ranking(rounding)
    return on_one_side(side, place, sentence(message), cause="precision", evidence=evidence, fix=fix, verified=helps)


def _words(damage: Damage, rounding: RoundingError) -> tuple[str, str]:
    reach = "from {:.3g} to {:.3g}".format(*damage.reach)
    alone = f"That alone moves the outputs by {_percent(damage.layer.error)} of their size."
    step, low, high = damage.grid or (0, 0, 0)
    match damage.kind:
        case "overflows":
            return (
                f"{damage.tensor} overflows float16: its values run {reach}, and float16 ends at 65504. {alone}",
                "A session on a CPU may compute these nodes in float32, and so hide the fault.",
            )
        case "clipped":
            return (
                f"{damage.tensor} is clipped: its values run {reach}, and it is quantised to the range from "
                f"{low:.3g} to {high:.3g}. {alone}",
                "Calibrating on inputs like this one, with the same preprocessing, widens the range.",
            )
        case "loses a part":
            return (
                f"{damage.tensor} is quantised with one scale for all that the Concat joins. One part runs {reach}, "
                f"and is lost under a step of {step:.3g}.",
                "Returning the parts as separate outputs gives each its own scale.",
            )
        case "loses its signal":
            with_step = f", under a step of {step:.3g}" if step else ""
            return (
                f"The outputs lose their signal: {' and '.join(rounding.formats)} values move them by "
                f"{_percent(rounding.error)} of their size. Most comes from {damage.tensor}, whose values run "
                f"{reach}{with_step}.",
                "More bits, or a scale for each channel, give a smaller step.",
            )


def _keep(rounding: RoundingError) -> str:
    passed = _LISTS[rounding.formats[-1]].format(list(rounding.kept))
    return (
        f"{passed}. With these nodes in float, the outputs' error goes from {_percent(rounding.error)} to "
        f"{_percent(rounding.error_if_kept)}."
    )


def _ranking(rounding: RoundingError) -> str | None:
    total = sum(layer.error**2 for layer in rounding.layers)
    if not total:
        return None
    shares = [
        f"{' + '.join(x.nodes[:2]) or x.place.module} {x.error**2 / total:.0%}" for x in rounding.layers[:_MOST_RANKED]
    ]
    untried = f" There was no time to try {rounding.untried} more." if rounding.untried else ""
    return f"The largest shares of the outputs' error: {', '.join(shares)}.{untried}"


def _percent(share: float) -> str:
    return "100% or more" if share >= 1 else f"{100 * share:.2g}%"
