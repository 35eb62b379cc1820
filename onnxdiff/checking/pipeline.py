"""The pipeline of `check`: capture, audit, report. Each phase gives a `Part`."""

from collections.abc import Callable, Sequence

from onnxdiff.acceptance.waiving import DOUBT
from onnxdiff.audit.audited import Audited
from onnxdiff.checking.forward import check_forward
from onnxdiff.checking.part import Part
from onnxdiff.report.model import Coverage, RegionResult, Report, SideSummary
from onnxdiff.sides.side import Side


def check_side(side: Side, name: str, progress: Callable[[str], None]) -> Report:
    progress("Running and exporting the model")
    capture = side.capture()
    progress("Auditing every call against ONNX Runtime")
    audited = Audited(capture, side.audit(), side.replay)
    return report_of([check_forward(audited)], audited, name)


def report_of(parts: Sequence[Part], side: Audited, name: str) -> Report:
    whole = sum(parts, Part())
    return Report(
        "mismatch" if whole.findings else "inconclusive" if any(x.kind == DOUBT for x in whole.notes) else "match",
        whole.findings,
        whole.notes,
        coverage_of(whole.regions, side),
        whole.regions,
        {"a": SideSummary(name, side.capture.environment)},
    )


def coverage_of(regions: Sequence[RegionResult], side: Audited) -> Coverage:
    not_judged = sum(region.result == "not judged" for region in regions)
    return Coverage(
        regions=len(regions),
        judged=len(regions) - not_judged,
        not_judged=not_judged,
        calls={"a": len(side.capture.calls)},
        opaque_calls={"a": sum(audit.result in ("opaque", "exporter") for audit in side.audits)},
    )
