"""Find where a float32 model casts its values to 16 bits, and the other side does not.

The calls behind such a cast have that dtype's bound, within which any float32 spelling agrees with them. A model with
16-bit weights or inputs, or under autocast, is meant to be that coarse, and is left to its bounds.
"""

from collections.abc import Iterator

import networkx as nx
import numpy as np

from onnxdiff.core.arrays import is_float, real, same_values
from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph, casts
from onnxdiff.core.operations import label
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName, opposite
from onnxdiff.core.text import sentence
from onnxdiff.judge.blame import place_of
from onnxdiff.judge.definitions import call_names
from onnxdiff.judge.fresh_inputs import FILL
from onnxdiff.judge.model_pair import ModelPair
from onnxdiff.judge.states import RegionStates

_NARROW = {"float16", "bfloat16"}
_CASTS = {"astype", "bfloat16", "cast", "float", "half", "to", "type", "typeas"}


def cast_findings(models: ModelPair, states: RegionStates) -> dict[int, Finding]:
    """By region: one for each run of 16-bit calls that has no finding yet."""
    if any(map(_is_narrow_by_design, models.graphs.values())):
        return {}
    found = {}
    for side in SIDES:
        graph = models.graphs[side]
        for calls in _narrow_runs(graph):
            indices = {call.index for call in calls}
            regions = [r for r in models.regions if any(call.index in indices for call in r.subgraph(side).calls)]
            first = next((call for call in calls if _rounds(graph, call)), None)
            if not first or any(r.index in states.faults for r in regions):
                continue
            region = next((r for r in regions if any(call is first for call in r.subgraph(side).calls)), None)
            dtype = graph.capture.values[first.outputs[0]].dtype
            if region and region.index not in states.ignored and not _uses(models, opposite(side), regions, dtype):
                found[region.index] = _finding(models, region, side, first, calls)
    return found


def _is_cast(call: Call) -> bool:
    return casts(call) or label(call.place.op) in _CASTS


def _dtypes(graph: Graph, values: tuple[str, ...]) -> set[str]:
    return {graph.capture.values[name].dtype for name in values}


def _is_narrow_by_design(graph: Graph) -> bool:
    for call in graph.calls:
        operands = [graph.capture.values[name] for name in call.inputs]
        if any(x.dtype in _NARROW and x.kind in ("parameter", "input") for x in operands):
            return True
        # Only autocast gives a narrower result than an operand.
        wide = any(x.dtype == "float32" and x.shape for x in operands)
        if wide and not _is_cast(call) and _dtypes(graph, call.outputs) & _NARROW:
            return True
    return False


def _narrow_runs(graph: Graph) -> Iterator[list[Call]]:
    """The calls that hand 16-bit values to each other."""
    links = nx.Graph()
    for call in graph.calls:
        values = (name for name in (*call.inputs, *call.outputs) if graph.capture.values[name].dtype in _NARROW)
        links.add_edges_from((call.index, name) for name in values)
    for run in nx.connected_components(links):
        yield [call for call in graph.calls if call.index in run]


def _rounds(graph: Graph, call: Call) -> bool:
    """A mask or a table that 16 bits hold exactly loses nothing on any input."""
    if not _is_cast(call) or not call.inputs or not _dtypes(graph, call.outputs) & _NARROW:
        return False
    before, after = (graph.capture.tensors[name] for name in (call.inputs[0], call.outputs[0]))
    if before.dtype == after.dtype or not is_float(before.dtype):
        return False
    return call.inputs[0] not in graph.tables or not same_values(*(np.maximum(real(x), FILL) for x in (before, after)))


def _uses(models: ModelPair, side: SideName, regions: list[Region], dtype: str) -> bool:
    """In these regions or next to them, since a cast that both sides make may lie on either side of a border."""
    nearby = {index for r in regions for index in (r.index, *r.sources, *models.readers[r.index])}
    calls = (call for index in nearby for call in models.regions[index].subgraph(side).calls)
    return any(dtype in _dtypes(models.graphs[side], call.outputs) for call in calls)


def _finding(models: ModelPair, region: Region, side: SideName, cast: Call, calls: list[Call]) -> Finding:
    graph, other = models.graphs[side], opposite(side)
    dtype = graph.capture.values[cast.outputs[0]].dtype
    computing = [call for call in calls if graph.computes(call) and not _is_cast(call)]
    inside = f", and runs {call_names(computing)} in it" if computing else ""
    places = {side: cast.place, other: place_of(next(reversed(models.computing(region, other)), None))}
    message = sentence(f"{models.name(side)} casts to {dtype} here{inside}. {sentence(models.name(other))} does not.")
    return Finding(
        "precision",
        message,
        places["a"],
        places["b"],
        side=side,
        fix="Cast alike on both sides, or pass --allow precision.",
        kind=message,
        region=region.index,
    )
