"""Findings about position tables: one that holds other values, and rotary embeddings that pair other features."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from onnxdiff.core.arrays import is_float, real
from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph, alike, calls_behind, casts, moves
from onnxdiff.core.operations import label
from onnxdiff.core.place import short_location
from onnxdiff.core.program import Program
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName
from onnxdiff.core.text import sentence
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.model_pair import ModelPair, Outcome, Setup
from onnxdiff.match.blocks import table_operands
from onnxdiff.match.similarity import near
from onnxdiff.reference.evaluate import move

_OTHER_BASE = "Give both models the same rotary base (rope_theta), and fill the tables again."
_OTHER_VALUES = "Compare the constructors that fill these, and the positions at which they are read."
_PAIRS = {"interleaved": "interleaved pairs (0, 1), (2, 3)", "halves": "half-split pairs (i, i + width / 2)"}


def table_finding(models: ModelPair, region: Region, outcome: Outcome, setup: Setup) -> Finding | None:
    """For a region that applies a table to equal data on both sides, where a side holds that table or its source."""
    applied = {side: _applied_table(models, region, side, setup) for side in SIDES}
    if not (applied["a"] and applied["b"]):
        return None
    (call_a, table_a, data_a), (call_b, table_b, data_b) = applied["a"], applied["b"]
    same_data = data_a.shape == region.layout.shape and near(data_a, data_b, [region.layout])
    if not (alike(call_a, call_b) and same_data):
        return None
    (name_a, reader_a), (name_b, reader_b) = (
        _source(models.graphs[s], x) for s, x in zip(SIDES, (table_a, table_b), strict=True)
    )
    if not (name_a or name_b):
        return None

    def described(side: SideName, name: str | None, table: str, reader: Call) -> str:
        if name is None:
            return f"{models.name(side)} computes it at {short_location(reader.place)}"
        computed = any(map(models.graphs[side].computes, calls_behind(models.sides[side].capture, [table])[-3:]))
        is_source = computed and len(models.graphs[side].shape(name)) == 1
        return f"{models.name(side)} {'computes it from' if is_source else 'reads it from'} {name}"

    message = (
        f"The two sides apply tables with other values: {described('a', name_a, table_a, reader_a or call_a)}, and "
        f"{described('b', name_b, table_b, reader_b or call_b)}."
    )
    remark, fix = describe_tables(models, name_a, name_b)
    message += remark
    places = (reader_a or call_a).place, (reader_b or call_b).place
    return Finding("definition", message, *places, fix=fix, evidence=outcome.evidence, kind=fix, region=region.index)


def describe_tables(models: ModelPair, *names: str | None) -> tuple[str, str]:
    """What there is to add about two stored tables that differ, and the fix."""
    a, b = (x and _rotary_base(models.sides[side].capture.tensors[x]) for side, x in zip(SIDES, names, strict=True))
    if a and b and a != b:
        return f" They hold a rotary base of {a:g} against {b:g}.", _OTHER_BASE
    return "", _OTHER_VALUES


def once_for_each_table(models: ModelPair, found: Mapping[int, Finding]) -> dict[int, Finding]:
    """Where A has one table for two of B's, the one finding is at that table, and none at the calls that apply it."""
    graph, regions = models.graphs["a"], models.regions
    unequal = (x for i, each in found.items() if each.cause == "weights" for x in models.unequal_weights(regions[i]))
    blamed = {pair.a.piece.parameter for pair in unequal}

    def repeats(region: Region, finding: Finding) -> bool:
        operands = finding.kind in (_OTHER_BASE, _OTHER_VALUES) and table_operands(graph, region.a.calls[-1])
        return bool(operands and _source(graph, operands[0])[0] in blamed)

    return {index: finding for index, finding in found.items() if not repeats(regions[index], finding)}


def _applied_table(
    models: ModelPair, region: Region, side: SideName, setup: Setup
) -> tuple[Call, str, np.ndarray] | None:
    """The region's last call, its table and its data."""
    graph, subgraph = models.graphs[side], region.subgraph(side)
    if not subgraph.calls or (operands := table_operands(graph, call := subgraph.calls[-1])) is None:
        return None
    *earlier, last = subgraph.program.instructions
    program = Program(tuple(earlier), (last.operands[call.inputs.index(operands[1])],))
    try:
        return call, operands[0], program.run(models.sides[side].plain, models.reader(region, side, setup))[0]
    except NotEvaluable:
        return None


def _source(graph: Graph, table: str) -> tuple[str | None, Call | None]:
    """The stored tensor behind a table, if it has one with a name, and the first call on the way from there."""
    calls, values = calls_behind(graph.capture, [table]), graph.capture.values
    reads = [(table, None), *((name, call) for call in calls for name in call.inputs)]
    stored = (
        (name, call)
        for name, call in reads
        if values[name].kind in ("parameter", "constant") and is_float(values[name].dtype) and values[name].size > 1
        if not name.startswith("constant:")
    )
    return next(stored, (None, calls[-1] if calls else None))


def _rotary_base(table: np.ndarray) -> float | None:
    """For frequencies, or their sines or cosines by position, that fall from 1 by a constant factor."""
    table = np.squeeze(real(table))
    if table.ndim == 2:
        with np.errstate(invalid="ignore"):
            table = (np.arccos if table[0, 0] else np.arcsin)(table[1])
        half = len(table) // 2
        table = table[::2] if table[0] == table[1] else table[:half] if table[0] == table[half] else table
    if (
        table.ndim != 1
        or len(table) < 3
        or not (table[1] > 0 and np.allclose(table[:3], table[1] ** np.arange(3), 1e-2))
    ):
        return None
    return float(f"{table[1] ** -len(table):.3g}")


def as_one_rotary_finding(models: ModelPair, found: Mapping[int, Finding]) -> dict[int, Finding]:
    """Two sides that turn other pairs of features differ in a handful of calls. Those are one mistake."""
    kept = dict(found)
    for index, finding in found.items():
        region = models.regions[index]
        if index not in kept or finding.cause != "definition":
            continue
        cuts = [next(_cuts(models.graphs[side], region.subgraph(side).calls), None) for side in SIDES]
        if not (cuts[0] and cuts[1]) or cuts[0][0] == cuts[1][0]:
            continue
        (style_a, call_a, turning), (style_b, call_b, _) = cuts[0], cuts[1]
        for other, each in found.items():
            value = models.regions[other].a.output
            if each.cause == "definition" and each.fix != _OTHER_BASE and value in turning:
                kept.pop(other, None)
        message = (
            f"The rotary embeddings turn other features together: {models.name('a')} takes {_PAIRS[style_a]}, "
            f"and {models.name('b')} {_PAIRS[style_b]}."
        )
        fix = "Use one layout on both sides, or permute the rows of each head in the query and key weights."
        kept[index] = replace(
            finding, message=sentence(message), a=call_a.place, b=call_b.place, fix=fix, verified=False, kind=message
        )
    return dict(sorted(kept.items()))


def _cuts(graph: Graph, calls: tuple[Call, ...]) -> Iterator[tuple[str, Call, set[str]]]:
    """The calls that cut a rotary embedding's input in two: how, and all the values of that embedding."""
    for call in calls:
        if (style := _style(graph, call)) is None:
            continue
        values, tables = {call.inputs[0]}, set[str]()
        for later in graph.calls:
            turns = label(later.place.op) in ("neg", "mul", "add", "sub") or moves(later) or casts(later)
            if turns and not values.isdisjoint(later.inputs):
                values.update(later.outputs)
                tables.update(x for x in later.inputs if x in graph.tables and label(later.place.op) == "mul")
        if tables:
            arranging = (x for c in calls_behind(graph.capture, tables) if moves(c) for x in c.outputs)
            yield style, call, values.union(arranging) - {call.inputs[0]}


def _style(graph: Graph, call: Call) -> Literal["interleaved", "halves"] | None:
    if call.fragment is None or not moves(call) or len(call.inputs) != 1 or call.inputs[0] in graph.tables:
        return None
    shape, size = graph.shape(call.inputs[0]), graph.size(call.inputs[0])
    if 2 * graph.size(call.outputs[0]) != size or not size:
        return None
    taken = move(call.fragment, [np.arange(size).reshape(shape)])[0].ravel()
    if len(np.unique(taken % 2)) == 1:
        return "interleaved"
    width = 2 * graph.shape(call.outputs[0])[-1]
    return "halves" if len(np.unique(taken % width // (width // 2))) == 1 else None
