"""Compare two series of captures, step by step.

The first step is judged as any two captures are. After it the weights drift apart, by rounding at the least, so each
later step is judged with B's weights in both models, and the drift is measured apart from that.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from onnxdiff.capture.records import Capture
from onnxdiff.capture.store import TensorWriter
from onnxdiff.comparison import Options, compare_sides
from onnxdiff.errors import OnnxdiffError
from onnxdiff.match.graph import Graph
from onnxdiff.match.transfer import Borrowed, differing
from onnxdiff.match.weights import WeightPair, pair_weights
from onnxdiff.report.model import Coverage, Finding, Report
from onnxdiff.stored.reading import StoredCapture, read_capture
from onnxdiff.stored.side import StoredSide, check_comparable, mode_of
from onnxdiff.stored.steps import step_folder, steps_in
from onnxdiff.stored.weight_drift import Gap, update_gap, weight_gap

_UPDATES_ALIKE = 0.01
"""Of an update's size. Rounding gives far less over a few steps, and another rate or optimizer far more."""
_MOST_STEPS_NAMED = 8


def compare_series(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    pairs: Iterable[tuple[str, str]] = (),
    ignore: Iterable[str] = (),
    progress: Callable[[str], None] = lambda step: None,
) -> Report:
    """Compare two folders that `record` wrote. Each finding is said once, with the steps that it occurs in."""
    folders, options = (Path(a), Path(b)), Options(pairs=tuple(pairs), ignore=tuple(ignore))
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
        Finding("unexplained", f"Only {folder} has {_named(lone)}, which could not be compared.")
        for folder, steps in zip((a, b), found, strict=True)
        if (lone := sorted(set(steps) - shared))
    ]
    return sorted(shared), notes


def _with_weights_of(b: Capture, a: StoredCapture, pairs: Sequence[WeightPair], scratch: Path) -> StoredCapture:
    writer = TensorWriter(scratch / "borrowed")
    for name, array in Borrowed(differing(pairs, a.capture, b), a.capture, b).items():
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
            "weights" if updates else "rounding",
            f"By step {step} the weights are up to {gap.size:.2g} of their size apart, in {gap.name}. "
            "The steps after the first were judged with b's weights on both sides.",
            gap.a,
            gap.b,
            phase="step",
        )


def _joined(reports: Mapping[int, Report], notes: Sequence[Finding], *, in_doubt: bool) -> Report:
    first = next(iter(reports.values()))
    verdicts = {report.verdict for report in reports.values()}
    coverages = [report.coverage for report in reports.values()]
    counts = {name: sum(getattr(c, name) for c in coverages) for name in ("regions", "judged", "not_judged", "ignored")}
    by_side = {
        name: {side: sum(getattr(each, name).get(side, 0) for each in coverages) for side in first.sides}
        for name in ("calls", "opaque_calls", "unused_calls")
    }
    coverage: Coverage = replace(first.coverage, **counts, **by_side)  # type: ignore[arg-type]
    return replace(
        first,
        verdict="mismatch"
        if "mismatch" in verdicts
        else "inconclusive"
        if in_doubt or verdicts != {"match"}
        else "match",
        findings=_said_once(reports, lambda report: report.findings),
        notes=(*notes, *_said_once(reports, _notes_that_hold(first))),
        coverage=coverage,
        regions=tuple(region for report in reports.values() for region in report.regions),
    )


def _notes_that_hold(first: Report) -> Callable[[Report], Iterable[Finding]]:
    """In later steps the recorded values are apart because the weights are, which those steps would call rounding."""
    return lambda report: (note for note in report.notes if report is first or note.cause != "rounding")


def _said_once(reports: Mapping[int, Report], pick: Callable[[Report], Iterable[Finding]]) -> tuple[Finding, ...]:
    seen: dict[object, tuple[Finding, dict[int, None]]] = {}
    regions_before = 0
    for step, report in reports.items():
        for item in pick(report):
            key = (item.cause, item.phase, item.side, item.a, item.b, item.a or item.b or item.message)
            region = None if item.region is None else regions_before + item.region
            seen.setdefault(key, (replace(item, region=region), {}))[1][step] = None
        regions_before += len(report.regions)

    def placed(item: Finding, steps: list[int]) -> Finding:
        when = "every step" if len(steps) == len(reports) > 1 else _named(steps)
        return replace(item, message=f"{item.message} Seen in {when}.", kind=item.kind and f"{item.kind} {when}")

    return tuple(placed(item, list(steps)) for item, steps in seen.values())


def _named(steps: Sequence[int]) -> str:
    more = f" and {len(steps) - _MOST_STEPS_NAMED} more" if len(steps) > _MOST_STEPS_NAMED else ""
    return f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps[:_MOST_STEPS_NAMED]))}{more}"
