"""Find where one side rounds to 16 bits what it should not: values in a float32 model, or a table in any.

The calls behind such a cast have that dtype's bound, within which any float32 spelling agrees with them. A model with
16-bit weights or inputs, or under autocast, is meant to be that coarse, and is left to its bounds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import networkx as nx
import numpy as np

from onnxdiff.core.arrays import is_float, real, same_values
from onnxdiff.core.capture import Call
from onnxdiff.core.claims import Differs, Unknown
from onnxdiff.core.draws import FILL
from onnxdiff.core.graph import Graph, casts
from onnxdiff.core.operations import label
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import exact
from onnxdiff.verify.changes import OwnDtype
from onnxdiff.verify.experiment import Experiment, Failed, attempt
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.outcome import Divergence, outcome_of
from onnxdiff.verify.region_claims import RegionClaims, RegionStatus
from onnxdiff.verify.witnesses import RegionWitness

_NARROW = {"float16", "bfloat16"}
_CASTS = {"astype", "bfloat16", "cast", "float", "half", "to", "type", "typeas"}


_MOST_TABLES = 4


@dataclass(frozen=True, eq=False)
class NarrowCast(RegionWitness):
    side: SideName
    cast: Call
    calls: Sequence[Call]
    """Those that hand the 16-bit values to each other."""

    @property
    def fault(self) -> str:
        return f"{self.side} casts to 16 bits"


@dataclass(frozen=True, eq=False)
class NarrowTable(RegionWitness):
    side: SideName
    name: str
    end: Region
    """Where the table's rounding has grown to `divergence`."""
    divergence: Divergence

    @property
    def fault(self) -> str:
        return f"{self.side} holds {self.name} in 16 bits"


def verify_casts(plain: Experiment, known: RegionClaims) -> Iterator[RegionStatus]:
    """One claim for each run of 16-bit calls in which nothing differs yet."""
    models = plain.models
    if any(map(_is_narrow_by_design, models.graphs.values())):
        return
    for side, graph in models.graphs.items():
        for calls in _narrow_runs(graph):
            indices = {call.index for call in calls}
            regions = [r for r in models.regions if any(call.index in indices for call in r.subgraph(side).calls)]
            first = next((call for call in calls if _rounds(graph, call)), None)
            if not first or any(r.index in known.faults for r in regions):
                continue
            region = next((r for r in regions if any(call is first for call in r.subgraph(side).calls)), None)
            dtype = graph.capture.values[first.outputs[0]].dtype
            if region and region.index not in known.ignored and not _uses(models, opposite(side), regions, dtype):
                yield region.index, Differs(NarrowCast(plain, region, side, first, calls))


def verify_tables(plain: Experiment, sound: set[int]) -> Iterator[RegionStatus]:
    """A 16-bit model holds its weights rounded, which is its dtype. A rounded table of frequencies ruins it."""
    models = plain.models
    tables = {key for side, key in models.recast if not models.sides[side].capture.values[key].requires_grad}
    readers = [region.index for region in models.regions if not tables.isdisjoint(region.b.program.leaves)]
    for end in (models.regions[index] for index in sorted(models.after(readers) & sound)):
        a, b = (models.recorded(end, side) for side in SIDES)
        if not is_float(b.dtype):
            continue
        apart = outcome_of(models, end, exact(a), exact(b)).relative
        if apart <= tolerances.BEYOND_PRECISION:
            continue
        for start in sorted(models.behind([end.index]).intersection(readers), reverse=True)[:_MOST_TABLES]:
            path = sorted(index for index in models.after([start]) & sound if index <= end.index)
            found = attempt(_rounded_table, plain, path, tables, apart)
            if isinstance(found, Failed):
                yield end.index, Unknown(f"its gap may come from a table in 16 bits: {found.reason}")
            elif found:
                yield found.region.index, Differs(found)
                return
        return


def _rounded_table(plain: Experiment, path: Sequence[int], tables: set[str], apart: float) -> NarrowTable | None:
    """The table that the path starts with, if rounding it opens most of the gap at the path's end."""
    models, start = plain.models, plain.models.regions[path[0]]
    read = [(side, str(key)) for side in SIDES for key in start.subgraph(side).program.leaves if key in tables]
    narrow = [(s, x) for s, x in read if models.sides[s].capture.tensors[x].dtype == models.recast.get((s, x))]
    if not narrow:
        return None
    experiment = plain.by("float64").changed(OwnDtype([name for _, name in read]))
    *_, (end, a, b) = experiment.through(path)
    outcome = outcome_of(models, end, a, b)
    if outcome.relative * tolerances.SHRINKS < apart:
        return None
    return NarrowTable(experiment, end if start.is_input else start, *narrow[0], end, outcome.divergence)


def is_cast(call: Call) -> bool:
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
        if wide and not is_cast(call) and _dtypes(graph, call.outputs) & _NARROW:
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
    if not is_cast(call) or not call.inputs or not _dtypes(graph, call.outputs) & _NARROW:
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
