"""`--init`: gather the pairs of weights before the sync overwrites A's."""

from collections.abc import Iterator

from onnxdiff.conversion.completion import Conversion
from onnxdiff.conversion.entries import entries_of
from onnxdiff.conversion.formulas import evaluated
from onnxdiff.conversion.initialisation import INITIAL, Drawn, judge_initialisation, sample
from onnxdiff.conversion.patterns import layer_of
from onnxdiff.conversion.plan import Plan
from onnxdiff.core.capture import Capture
from onnxdiff.core.place import Place
from onnxdiff.core.registry import framework_named
from onnxdiff.core.report import Finding
from onnxdiff.core.result import Result, doubted
from onnxdiff.core.text import listed
from onnxdiff.sides.side import Side
from onnxdiff.verify.selection import Selection


def compare_initialisation(
    sides: tuple[Side, Side], a: Capture, b: Capture, plan: Plan, selection: Selection
) -> Result:
    conversion = Conversion(entries_of(sides[0], a), entries_of(sides[1], b))
    conversion.add_run(plan.formulas(a, b))
    conversion.add_tables(a)
    conversion.add_siblings()
    conversion.add_names(alike=a.environment["framework"] == b.environment["framework"])
    # The parts of a packed matrix may each have an initialiser of their own.
    pairs = {(x.a.piece.parameter, x.b.piece.parameter): x for x in reversed(plan.pairs) if x.layout}
    whole = [key for key in conversion.formulas if key in plan.computed or key in conversion.inferred]

    def place_of(key: str) -> Place:
        return Place(layer_of(key), conversion.a[key].layer, None, None)

    def weights() -> Iterator[Drawn]:
        for (key, _), pair in reversed(pairs.items()):
            arrays = pair.a.piece.read(a.tensors), pair.b.piece.read(b.tensors)
            yield Drawn(key, sample(arrays[0]), sample(arrays[1]), (pair.a.call.place, pair.b.call.place))
        for key in whole:
            other = evaluated(conversion.formulas[key], b.tensors).read()
            yield Drawn(key, sample(a.tensors[key]), sample(other), (place_of(key), None))

    chosen = (each for each in weights() if not selection.leaves_out_place(each.places[0]))
    result = judge_initialisation(chosen, len(pairs) + len(whole), framework_named(a.environment["framework"]))
    missing = [key for key in conversion.missing if not selection.leaves_out_place(place_of(key))]
    note = Finding("weights", f"--init found no counterpart for {listed(missing)}.", fix="Pass --ignore for each.")
    return result + doubted(INITIAL, note) if missing else result
