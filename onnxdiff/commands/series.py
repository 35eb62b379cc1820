"""Compare two series of captures, step by step.

The first step is judged as any two captures are. After it the weights drift apart, by rounding at the least, so each
later step is judged with B's weights in both models, and the drift is measured apart from that.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from onnxdiff.commands.compare import compare_sides
from onnxdiff.commands.joining import joined, named
from onnxdiff.commands.plan import Options
from onnxdiff.core.capture import Capture
from onnxdiff.core.graph import Graph
from onnxdiff.core.report import Finding, Report
from onnxdiff.errors import OnnxdiffError
from onnxdiff.judge.weight_drift import Gap, update_gap, weight_gap
from onnxdiff.match.transfer import TransferredWeights, differing
from onnxdiff.match.weights import WeightPair, pair_weights
from onnxdiff.recording.store import TensorWriter
from onnxdiff.sides.capture_side import StoredSide, check_comparable, mode_of
from onnxdiff.storage.reading import StoredCapture, read_capture
from onnxdiff.storage.steps import step_folder, steps_in

_UPDATES_ALIKE = 0.01
"""Of an update's size. Rounding gives far less over a few steps, and another rate or optimizer far more."""


def compare_series(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    options: Options = Options(),  # noqa: B008  (frozen)
    progress: Callable[[str], None] = lambda step: None,
) -> Report:
    """Compare two folders that `record` wrote. Each finding is said once, with the steps that it occurs in."""
    folders = Path(a), Path(b)
    steps, lone = _shared_steps(*folders)
    reports: dict[int, Report] = {}
    apart: dict[int, Gap] = {}
    updates: dict[int, Gap] = {}
    earlier: tuple[int, tuple[Capture, Capture]] | None = None
    for step in steps:
        progress(f"Comparing step {step}")
        x, y = (read_capture(step_folder(folder, step)) for folder in folders)
        check_comparable(x, y)
        captures, options = (x.capture, y.capture), replace(options, mode=mode_of(x))
        with tempfile.TemporaryDirectory(prefix="onnxdiff-", ignore_cleanup_errors=True) as scratch:
            if earlier:
                graph_a, graph_b = (Graph(each, each.outputs.values()) for each in captures)
                weights = pair_weights(graph_a, graph_b, options.pairs).pairs
                if (gap := weight_gap(weights, *captures)) and gap.size:
                    apart[step] = gap
                if (gap := update_gap(weights, earlier[1], captures, step - earlier[0])) and gap.size > _UPDATES_ALIKE:
                    updates[step] = gap
                x = _with_weights_of(y.capture, x, weights, Path(scratch))
            reports[step] = compare_sides(
                StoredSide(x), StoredSide(y), names=(str(a), str(b)), options=options, progress=lambda _: None
            )
        earlier = step, captures
    return _joined(reports, [*_drift_notes(apart, updates), *lone], in_doubt=bool(updates))


def _shared_steps(a: Path, b: Path) -> tuple[list[int], list[Finding]]:
    found = [steps_in(a), steps_in(b)]
    for folder, steps in zip((a, b), found, strict=True):
        if not steps:
            raise OnnxdiffError(f"{folder} holds no steps. Compare a series with another that onnxdiff.record wrote.")
    shared = set(found[0]) & set(found[1])
    if not shared:
        raise OnnxdiffError(f"{a} and {b} have no step in common. Record both with the same `every`.")
    notes = [
        Finding("unexplained", f"Only {folder} has {named('step', lone)}, which could not be compared.")
        for folder, steps in zip((a, b), found, strict=True)
        if (lone := sorted(set(steps) - shared))
    ]
    return sorted(shared), notes


def _with_weights_of(b: Capture, a: StoredCapture, pairs: Sequence[WeightPair], scratch: Path) -> StoredCapture:
    writer = TensorWriter(scratch / "borrowed")
    for name, array in TransferredWeights(differing(pairs, a.capture, b), a.capture, b).items():
        writer.add(name, array)
    return replace(a, capture=replace(a.capture, tensors={**a.capture.tensors, **writer.tensors}))


def _drift_notes(apart: Mapping[int, Gap], updates: Mapping[int, Gap]) -> Iterable[Finding]:
    if updates:
        step, gap = next(iter(updates.items()))
        yield Finding(
            "unexplained",
            f"The two runs changed their weights differently, first before step {step}: the changes of {gap.name} "
            f"differ by {gap.size:.2g} of their size. Forward captures cannot tell why.",
            gap.a,
            gap.b,
            phase="step",
            fix="Compare the two live models with --train --steps, which judges the gradients and the optimizers.",
        )
    if apart:
        gap = apart[step := max(apart)]
        yield Finding(
            "weights" if updates else "unexplained" if gap.size > _UPDATES_ALIKE else "rounding",
            f"By step {step} the weights are up to {gap.size:.2g} of their size apart, in {gap.name}. "
            "The steps after the first were judged with b's weights on both sides.",
            gap.a,
            gap.b,
            phase="step",
        )


def _joined(reports: Mapping[int, Report], notes: Sequence[Finding], *, in_doubt: bool) -> Report:
    first = min(reports)
    # In later steps the recorded values are apart because the weights are, which those steps would call rounding.
    whole = joined(
        {
            str(step): replace(each, notes=tuple(x for x in each.notes if step == first or x.cause != "rounding"))
            for step, each in reports.items()
        },
        "step",
    )
    verdict = "inconclusive" if in_doubt and whole.verdict == "match" else whole.verdict
    return replace(whole, verdict=verdict, notes=(*notes, *whole.notes))
