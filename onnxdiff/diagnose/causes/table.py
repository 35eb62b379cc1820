"""The two sides apply position tables that hold other values."""

import numpy as np

from onnxdiff.core.capture import Call
from onnxdiff.core.graph import alike, calls_behind
from onnxdiff.core.place import short_location
from onnxdiff.core.program import Program
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.region_context import RegionContext
from onnxdiff.diagnose.tables import describe_tables, stored_table
from onnxdiff.match.blocks import table_operands
from onnxdiff.match.similarity import near
from onnxdiff.verify.experiment import Experiment


def recognise(context: RegionContext) -> Explanation | None:
    """For a region that applies a table to equal data on both sides, where a side holds that table or its source."""
    models, region = context.models, context.region
    applied = {side: _applied_table(context.experiment, region, side) for side in SIDES}
    if not (applied["a"] and applied["b"]):
        return None
    (call_a, table_a, data_a), (call_b, table_b, data_b) = applied["a"], applied["b"]
    same_data = data_a.shape == region.layout.shape and near(data_a, data_b, [region.layout])
    if not (alike(call_a, call_b) and same_data):
        return None
    (name_a, reader_a), (name_b, reader_b) = (
        stored_table(models.graphs[s], x) for s, x in zip(SIDES, (table_a, table_b), strict=True)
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
    return Explanation(message, *places, fix=fix, kind=fix, table="other base" if remark else "other values")


def _applied_table(experiment: Experiment, region: Region, side: SideName) -> tuple[Call, str, np.ndarray] | None:
    """The region's last call, its table and its data."""
    models = experiment.models
    graph, subgraph = models.graphs[side], region.subgraph(side)
    if not subgraph.calls or (operands := table_operands(graph, call := subgraph.calls[-1])) is None:
        return None
    *earlier, last = subgraph.program.instructions
    program = Program(tuple(earlier), (last.operands[call.inputs.index(operands[1])],))
    return call, operands[0], program.run(models.sides[side].plain, experiment.reader(region, side))[0]
