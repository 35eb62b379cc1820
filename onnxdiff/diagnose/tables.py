"""Read position tables: which stored tensor is behind one, and which rotary base it holds."""

import numpy as np

from onnxdiff.core.arrays import is_float, real
from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph, calls_behind
from onnxdiff.core.report import SIDES
from onnxdiff.verify.model_pair import ModelPair

OTHER_BASE = "Give both models the same rotary base (rope_theta), and fill the tables again."
OTHER_VALUES = "Compare the constructors that fill these, and the positions at which they are read."


def describe_tables(models: ModelPair, *names: str | None) -> tuple[str, str]:
    """What there is to add about two stored tables that differ, and the fix."""
    a, b = (x and _rotary_base(models.sides[side].capture.tensors[x]) for side, x in zip(SIDES, names, strict=True))
    if a and b and a != b:
        return f" They hold a rotary base of {a:g} against {b:g}.", OTHER_BASE
    return "", OTHER_VALUES


def stored_table(graph: Graph, table: str) -> tuple[str | None, Call | None]:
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
