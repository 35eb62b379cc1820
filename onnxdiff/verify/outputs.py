"""Claims about what no region covers: an output that only one side returns, and what could not be recorded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import Claim, Differs, Observable, Waived, Witness
from onnxdiff.core.graph import Graph, moves
from onnxdiff.core.mode import READ, output_name
from onnxdiff.core.report import SIDES, Finding, SideName, finding_at, opposite
from onnxdiff.core.result import Result, claimed, doubted
from onnxdiff.match.outputs import OutputPair
from onnxdiff.verify.coverage import observable
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.selection import Selection


@dataclass(frozen=True, eq=False)
class LoneOutputs(Witness):
    models: ModelPair
    side: SideName
    pairs: Sequence[OutputPair]

    @property
    def fault(self) -> str:
        return f"only {self.side} returns {', '.join(output_name(pair.path) for pair in self.pairs)}"


def verify_outputs(models: ModelPair, selection: Selection) -> Result:
    result = Result(notes=tuple(_shape_notes(models)))
    for side in SIDES:
        lone = [x for x in models.outputs if x[opposite(side)] is None and not _is_counter(models, x)]
        for start, held in _spare_objects(models, side).items():
            lone = [pair for pair in lone if pair not in held]
            message = (
                f"Only {models.name(side)} returns the object {output_name(start[:-1])}. "
                "Its tensors lead to the other outputs, and were judged on the way there."
            )
            result += Result(notes=(Finding("unexplained", message, side=side),))
        if unwanted := [pair for pair in lone if selection.leaves_out_output(pair.path)]:
            result += claimed(Claim(tuple(map(observable, unwanted)), Waived("--ignore or --only")))
        if wanted := [pair for pair in lone if pair not in unwanted]:
            result += claimed(Claim(tuple(map(observable, wanted)), Differs(LoneOutputs(models, side, wanted))))
        result += recording_remarks(models.sides[side].capture, side)
    return result


def recording_remarks(capture: Capture, side: SideName) -> Result:
    result = Result()
    for remark in capture.remarks:
        note = finding_at(side, remark.place, "unexplained", remark.message, kind=remark.message)
        hidden = Observable("output", f"all that side {side} returns")
        result += doubted(hidden, note) if remark.hides_results else Result(notes=(note,))
    return result


def _shape_notes(models: ModelPair) -> Iterator[Finding]:
    """For the two cases in which the matcher lets an output have another shape on each side."""
    for pair, end in models.ends():
        a, b = (models.graphs[side].shape(end.subgraph(side).output) for side in SIDES)
        if end.layout.shape != a or (a == b and end.layout.keeps_order) or pair.path.startswith(READ):
            continue
        shapes = f"{list(a)} in {models.name('a')} and {list(b)} in {models.name('b')}"
        if {a, b} == {(), (1,)}:
            yield Finding("unexplained", f"The shape of {output_name(pair.path)} is {shapes}. Both hold one number.")
        else:
            message = f"The attention's keys or values in {output_name(pair.path)} have their axes in another order"
            yield Finding("unexplained", f"{message}: {shapes}. They were compared as a cache.", kind="cache layout")


def _spare_objects(models: ModelPair, side: SideName) -> dict[str, list[OutputPair]]:
    """The objects that only this side returns and that hold nothing new, as a cache does that is on by default."""
    graph, objects = models.graphs[side], defaultdict(list)
    for pair in models.outputs:
        paths = [path for path, value in graph.capture.outputs.items() if value == pair[side]]
        path = pair.path if pair.path in paths else next(iter(paths), "")
        if paths and not _is_counter(models, pair) and (start := graph.capture.object_around(path)):
            objects[start].append(pair)
    return {
        start: held
        for start, held in objects.items()
        if all(x[opposite(side)] is None and _leads_on(graph, x[side] or "") for x in held)
    }


def _leads_on(graph: Graph, value: str) -> bool:
    """Whether the compared outputs depend on the value, or on the one of which it is a part, as a window is."""
    call = graph.producer.get(value)
    if graph.consumers[value] or call is None:
        return bool(graph.consumers[value])
    return moves(call) and len(call.inputs) == 1 and _leads_on(graph, call.inputs[0])


def _is_counter(models: ModelPair, pair: OutputPair) -> bool:
    """One whole number that only one side keeps in an object beside tensors, as a cache counts the tokens seen."""
    if pair.a and pair.b:
        return False
    side: SideName = "a" if pair.a else "b"
    graph, value = models.graphs[side], models.sides[side].capture.values[pair[side] or ""]
    if value.shape or is_float(value.dtype) or not graph.capture.object_around(pair.path):
        return False
    read = {name for call in graph.behind([value.name]) for name in call.inputs}
    return read.isdisjoint(graph.capture.inputs.values())  # It counts, and does not look at the data.
