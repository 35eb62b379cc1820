"""A constant holds other numbers: one in an attribute or a buffer, or one that is made of a list or an array."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.capture import Call, Value
from onnxdiff.core.edits import SetConstant
from onnxdiff.core.graph import imports_data
from onnxdiff.core.place import Place, short_location
from onnxdiff.core.report import SIDES, Cause, SideName
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.context import Context
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.sources import line_that_made
from onnxdiff.diagnose.tables import describe_tables
from onnxdiff.reference import tolerances
from onnxdiff.verify.changes import Change, OtherResults, OtherWeights
from onnxdiff.verify.experiment import attempt
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.witnesses import RegionWitness, ResultsDiffer, WeightsDiffer

_MOST_SHOWN = 8
_MOST_TRIED = 6
_MOST_WRITTEN = 256  # numbers of a constant that stands in the source


@dataclass(frozen=True, eq=False)
class _Constant:
    value: str
    name: str | None
    array: np.ndarray
    call: Call
    """The one that makes it, or else the first that reads it."""


def recognise(context: Context[ResultsDiffer | WeightsDiffer]) -> Explanation | None:
    """Only where the region agrees once A has B's numbers."""
    witness = context.witness
    found = {side: _constants(witness, side) for side in SIDES}
    own = [a for a in found["a"] if not any(_same(a, b) for b in found["b"])]
    other = [b for b in found["b"] if not any(_same(a, b) for a in found["a"])]
    pairs = [(a, b) for a, b in product(own, other) if a.array.size == b.array.size][:_MOST_TRIED]
    together = [(a, b) for a, b in zip(own, other, strict=False) if a.array.size == b.array.size]
    for chosen in [*([pair] for pair in pairs), together] if pairs else ():
        outcome = attempt(witness.experiment.changed(*(_given(a, b) for a, b in chosen)).compare, witness.region)
        if chosen and outcome and outcome.agrees:
            return _explained(witness, chosen)
    return None


def _constants(witness: RegionWitness, side: SideName) -> list[_Constant]:
    capture, subgraph = witness.models.sides[side].capture, witness.region.subgraph(side)
    if capture.environment["framework"] == "onnxruntime":
        return []  # An exported file names its constants as its exporter pleases, and has no line to give.
    found: dict[str, _Constant] = {}
    # A constant can be a region of its own, with no call in it.
    for call in subgraph.calls or witness.models.graphs[side].consumers[subgraph.output][:1]:
        if not call.inputs and (imports_data(call) or call.place.op == "hidden code") and not call.follows_readout:
            found[call.outputs[0]] = _Constant(call.outputs[0], None, capture.tensors[call.outputs[0]], call)
        for value in (capture.values[name] for name in call.inputs if name in subgraph.program.leaves):
            # A large buffer that checkpoints hold is as a rule loaded, and not written in the source.
            written = value.name in capture.unsaved or value.size <= _MOST_SHOWN
            if value.kind == "constant" or (value.kind == "parameter" and written and not _is_weight(value, call)):
                name = None if value.name.startswith("constant:") else value.name
                found.setdefault(value.name, _Constant(value.name, name, capture.tensors[value.name], call))
    return [each for each in found.values() if each.array.dtype.kind != "c"]


def _is_weight(value: Value, reader: Call) -> bool:
    """A frozen weight or a running statistic is told by the layer or the argument that takes it."""
    role = reader.roles[reader.inputs.index(value.name)] if reader.roles else ""
    named = value.name.endswith(("weight", "bias"))
    return value.requires_grad or named or role.endswith(("weight", "bias", "mean", "var", "variance"))


def _same(a: _Constant, b: _Constant) -> bool:
    return a.array.size == b.array.size and not _unequal(a, b).size


def _unequal(a: _Constant, b: _Constant) -> np.ndarray:
    return np.flatnonzero(~np.isclose(_flat(a), _flat(b), tolerances.LAST_BITS, 0, equal_nan=True))


def _flat(constant: _Constant) -> np.ndarray:
    return real(constant.array).ravel()


def _given(a: _Constant, b: _Constant) -> Change:
    array = b.array.reshape(a.array.shape).astype(a.array.dtype)
    if a.value in a.call.outputs:
        return OtherResults("a", a.call.index, lambda _: [array])
    return OtherWeights({"a": {a.value: array}, "b": {}})


def _explained(witness: RegionWitness, pairs: Sequence[tuple[_Constant, _Constant]]) -> Explanation | None:
    models = witness.models
    port, reference = (models.name(side) for side in SIDES)
    lines, edits, places = [], [], []
    for a, b in pairs:
        if a.name and b.name and describe_tables(models, a.name, b.name)[0]:
            return None  # A rotary base says more than the numbers do.
        unequal = _unequal(a, b)
        (name_a, at_a), (name_b, at_b) = _origin(models, "a", a, unequal), _origin(models, "b", b, unequal)
        lines.append(
            sentence(
                f"{port}'s {name_a} holds {_shown(a, unequal)}, where {reference}'s {name_b} holds "
                f"{_shown(b, unequal)}.{_relation(a, b, unequal)}"
            )
        )
        places.append((at_a, at_b))
        if a.array.size <= _MOST_WRITTEN:
            edits.append(SetConstant(at_a, _numbers(a), _numbers(b)))
    lines_of_a = " and ".join(dict.fromkeys(short_location(place) for place, _ in places))
    fix = f"Give it {reference}'s values at {lines_of_a}."
    cause: Cause = "weights" if isinstance(witness, WeightsDiffer) else "definition"
    return Explanation("\n".join(lines), *places[0], cause=cause, fix=fix, kind=fix, edits=tuple(edits))


def _origin(models: ModelPair, side: SideName, constant: _Constant, unequal: np.ndarray) -> tuple[str, Place]:
    """What to call it, and where it is made. The place of its call stands in where the source does not tell."""
    place, telling = constant.call.place, _flat(constant)[unequal[:_MOST_SHOWN]]
    attribute = constant.name and constant.name.rpartition(".")[2]
    makes = constant.value in constant.call.outputs
    made = line_that_made(place, attribute, telling.tolist(), makes=makes) if models.sides[side].live else None
    if made is None:
        return constant.name or "constant", place
    name, line = constant.name or made[0], made[1]
    return name, replace(place, op=name.rpartition(".")[2], line=line) if line != place.line else place


def _numbers(constant: _Constant) -> tuple[float, ...]:
    """Each as short as its dtype allows, and so as a rule as it was written."""
    flat = constant.array.ravel()
    return tuple(float(str(x)) for x in flat) if flat.dtype.kind == "f" else tuple(_flat(constant).tolist())


def _shown(constant: _Constant, unequal: np.ndarray) -> str:
    flat = _flat(constant)
    if flat.size > _MOST_SHOWN:
        return f"{flat[unequal[0]]:.7g} at element {unequal[0]}"
    numbers = ", ".join(f"{number:.8g}" for number in _numbers(constant))
    return f"[{numbers}]" if constant.array.ndim else numbers


def _relation(a: _Constant, b: _Constant, unequal: np.ndarray) -> str:
    x, y = _flat(a), _flat(b)
    if np.array_equal(x, y[::-1]):
        return f" That is the reverse order{', as BGR is of RGB' if x.size == 3 else ''}."
    if np.array_equal(np.sort(x), np.sort(y)):
        return " Those are the same numbers in another order."
    return (
        f" {unequal.size} of their {x.size} elements differ{'s' * (unequal.size == 1)}." if x.size > _MOST_SHOWN else ""
    )
