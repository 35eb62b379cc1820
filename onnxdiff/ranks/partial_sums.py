"""What goes wrong between a row-parallel or vocabulary-parallel layer and its all-reduce."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.fragment import MOVERS
from onnxdiff.core.operations import is_collective, label, short_name
from onnxdiff.core.report import Finding
from onnxdiff.ranks.parts import Part, Step, all_same, ranks_of
from onnxdiff.ranks.placement import Joined, Shard

_LINEAR = MOVERS | {
    *("Add", "Sub", "Sum", "Neg", "Mul", "Div", "Cast", "CastLike", "Where", "Shape", "Dropout"),
    *("ScatterND", "ScatterElements", "ReduceSum", "ReduceMean", "MatMul", "Gemm", "Conv"),
}
Values = Mapping[tuple[int, str], Joined]
"""By a part's index and its own name for the value."""


def missing_reduction(
    parts: Sequence[Part], index: int, call: Call, step_of: Callable[[Call], Step]
) -> tuple[str, Finding] | None:
    """For a call that gives partial sums which are used unreduced: the value that should be summed, and the finding."""
    graph, waiting, seen, use = parts[index].graph, list(call.outputs), set(), None

    def alike(reader: Call, values: Callable[[Call], Sequence[str]]) -> list[bool]:
        held = [[parts[p].capture.tensors[name] for name in values(x)] for p, x in step_of(reader).items()]
        return [all_same(arrays) for arrays in zip(*held, strict=False)]

    while waiting and not use:
        value = waiting.pop()
        use = "the model returns them" if value in graph.capture.outputs.values() else None
        for reader in (each for each in graph.consumers[value] if each.index not in seen):
            seen.add(reader.index)
            # Code that was not recorded, such as a C++ layer, may hold the collective.
            if is_collective(reader.place.op) or (not reader.fragment and all(alike(reader, lambda x: x.outputs))):
                continue
            same = zip(reader.inputs, alike(reader, lambda x: x.inputs), strict=False)
            if not _is_linear(reader, value) or any(x in graph.parameter_views and not equal for x, equal in same):
                use = use or f"{short_name(reader.place.op)} uses them"
            waiting += reader.outputs
    if not use:
        return None
    last = call.outputs[0]
    while len(readers := graph.consumers[last]) == 1 and _only_masks(parts[index], readers[0], last):
        last = readers[0].outputs[0]
    message = f"An all-reduce is missing: on {ranks_of(parts)} this call gives partial sums, and {use} unreduced."
    return last, Finding("definition", message, call.place, fix="Sum its result over the ranks with all_reduce.")


def _is_linear(call: Call, value: str) -> bool:
    if call.fragment is None:
        return True
    graph = call.fragment.model.graph
    reached = {each.name for each, name in zip(graph.input, call.inputs, strict=True) if name == value}
    for node in (each for each in graph.node if not reached.isdisjoint(each.input) and each.op_type != "Shape"):
        if node.op_type not in _LINEAR:
            return False
        reached.update(node.output)
    return True


def _only_masks(part: Part, call: Call, value: str) -> bool:
    plain = label(call.place.op) not in ("add", "sub") and part.graph.parameter_views.isdisjoint(call.inputs)
    return plain and call.fragment is not None and _is_linear(call, value)


def repeated_bias(parts: Sequence[Part], step: Step, values: Values) -> Finding | None:
    """For a call that gives partial sums."""
    index, call = next(iter(step.items()))
    for name, role in zip(call.inputs, call.roles, strict=False):
        own = parts[index].capture.values[name]
        adds = label(call.place.op) == "add" or role == "bias" or name.endswith("bias")
        everywhere = sum(name in each.inputs for each in step.values()) == len(parts)
        if adds and everywhere and own.kind == "parameter" and values[index, name].placement == "replicated":
            message = (
                f"Each of {ranks_of(parts)} adds {name} before the all-reduce, so the sum holds it {len(parts)} times."
            )
            return Finding("definition", message, call.place, fix="Add it after the all-reduce.")
    return None


def wrong_offset(parts: Sequence[Part], step: Step, values: Values) -> Finding | None:
    """For a lookup in a table that is sharded by its rows."""
    wrong, place = [], None
    for index, call in step.items():
        tensors = parts[index].capture.tensors
        tables = [x for name in call.inputs if isinstance((x := values[index, name]).placement, Shard)]
        looked_up = [name for name in call.inputs if tensors[name].dtype.kind == "i"]
        if label(call.place.op) != "embedding" or len(tables) != 1 or len(looked_up) != 1:
            return None
        rows = tables[0].positions[index]
        ids, shift = _token_ids(parts[index], index, looked_up[0], values, len(rows))
        own = np.isin(tensors[ids], rows)
        if own.shape == tensors[looked_up[0]].shape and np.any((tensors[ids] - tensors[looked_up[0]])[own] != rows[0]):
            wrong.append((parts[index], f"{rows[0]} to {rows[-1]}"))
            place = place or (shift or call).place
    if not wrong:
        return None
    message = (
        f"The vocabulary offset is wrong on {ranks_of(part for part, _ in wrong)}: rank {wrong[0][0].ranks[0]} holds "
        f"the rows of the tokens {wrong[0][1]}, and looks up other rows for them."
    )
    return Finding("definition", message, place, fix="Subtract the number of the first token that the rank holds.")


def _token_ids(part: Part, index: int, name: str, values: Values, rows: int) -> tuple[str, Call | None]:
    """The ids that all ranks share behind these row numbers, and the call that shifts them."""
    shift = None
    while call := part.graph.producer.get(name):
        if values[index, name].placement == "replicated" and np.any(part.capture.tensors[name] >= rows):
            break
        shift = call if label(call.place.op) in ("add", "sub") else shift
        alike = [x for x in part.values(call.inputs) if x.dtype.startswith("int") and x.size == part.graph.size(name)]
        if not alike:
            break
        name = alike[0].name
    return name, shift
