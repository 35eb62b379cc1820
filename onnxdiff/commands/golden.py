"""`--reference`: hold a model against its golden run. The model is side a, and the golden run side b."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from onnxdiff.commands.acceptance.waiving import DOUBT
from onnxdiff.commands.compare import compare_sides
from onnxdiff.commands.golden_substitutes import Changed, Substitutes
from onnxdiff.commands.plan import Options
from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Capture
from onnxdiff.core.mode import LOSS, Mode
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding, RegionResult, Report
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.judge.single.part import Part
from onnxdiff.report.wording import main_place
from onnxdiff.sides.forward_only import ForwardOnly
from onnxdiff.sides.side import Replay, Side

_UPDATE = "If the change is meant, pass --update-reference."
_OF_AN_AUDIT = ("kernel", "precision", "exporter", "runtime")


@dataclass(frozen=True)
class _Finished(ForwardOnly):
    """A side that has run and been audited already."""

    run: Evaluator
    replay: Replay | None

    def capture(self) -> Capture:
        return self.run.capture

    def audit(self) -> Sequence[Audit]:
        return self.run.audits


def compare_with_golden(
    live: Evaluator,
    reference: Side,
    own: Part,
    *,
    names: tuple[str, str],
    train: bool,
    only: tuple[str, ...],
    progress: Callable[[str], None],
) -> tuple[Part, Report]:
    """What the comparison adds to the model's `own` audit, and the comparison itself. It takes no gradients."""
    progress("Reading the reference")
    golden = Evaluator(reference.capture(), reference.audit(), reference.replay)
    if (LOSS in live.capture.outputs) != (LOSS in golden.capture.outputs):
        live, golden = (replace(side, capture=without_loss(side.capture)) for side in (live, golden))
    substitutes = Substitutes(live, golden, recomputed=golden.capture.environment["framework"] == "onnxruntime")
    a, b = cast(Side, _Finished(live, live.replay)), cast(Side, _Finished(golden, substitutes.replay))
    report = compare_sides(a, b, names=names, options=Options(only=only, mode=Mode(train)), progress=progress)
    return _with_opaque_changes(_new_in(report, own), substitutes.changed, report.verdict == "inconclusive"), report


def _new_in(report: Report, own: Part) -> Part:
    said = {_identity(item.cause, item.a) for item in (*own.findings, *own.notes)}
    findings = [x for x in report.findings if x.cause not in _OF_AN_AUDIT or _identity(x.cause, x.a) not in said]
    regions, notes = list(report.regions), []
    for note in report.notes:
        if _is_change(note):
            findings.append(note)
            if note.region is not None:
                regions[note.region] = replace(regions[note.region], result=note.cause)
        elif not (note.side and _is_said(note, said)):
            notes.append(note)
    return Part(tuple(regions), tuple(map(_with_advice, findings)), tuple(notes))


def _with_opaque_changes(part: Part, changes: Sequence[Changed], inconclusive: bool) -> Part:
    """The judge lets a small gap pass after a part that it could not judge. A golden run must not."""
    regions, findings, notes = list(part.regions), list(part.findings), list(part.notes)
    doubt = False
    for change in changes:
        unjudged = [i for i, x in enumerate(regions) if x.result == "not judged" and change.golden.place in x.b]
        if unjudged and change.live:
            findings.append(_opaque_finding(change, change.live.place, unjudged[0]))
            for index in unjudged:
                regions[index] = replace(regions[index], result="definition", excess=change.excess, reason=None)
        elif unjudged:
            doubt = True
    explained = len(findings) > len(part.findings) and all(region.result != "not judged" for region in regions)
    if doubt or (inconclusive and not explained):
        message = "The model differs from the reference in a part that could not be judged."
        notes.append(Finding("unexplained", message, fix=_UPDATE, kind=DOUBT))
    return Part(tuple(regions), tuple(findings), tuple(notes))


def without_loss(capture: Capture) -> Capture:
    return replace(capture, outputs={path: value for path, value in capture.outputs.items() if path != LOSS})


def with_drift(own: Part, compared: Sequence[RegionResult]) -> Part:
    """Each call that the audit could not judge, with how far the two runs are apart there."""

    def drifts(place: Place) -> Iterator[float]:
        unjudged = (region for region in compared if region.result == "not judged" and place in region.a)
        return (float("inf") if region.drift is None else region.drift for region in unjudged)

    regions = (
        replace(region, drift=max(drifts(region.a[0]), default=0.0))
        if region.result == "not judged" and region.a
        else region
        for region in own.regions
    )
    return replace(own, regions=tuple(regions))


def _identity(cause: str, place: Place | None) -> tuple[str, ...]:
    """With no line, since the golden run's code may have moved."""
    return (cause, place.module, place.op) if place else (cause,)


def _is_said(note: Finding, said: set[tuple[str, ...]]) -> bool:
    """How well a call exports is the audit's business, and says nothing about a change."""
    return note.cause in ("exporter", "runtime") or _identity(note.cause, main_place(note)) in said


def _is_change(note: Finding) -> bool:
    """Between two ports, a difference that this input does not show is a note. Here someone changed the model."""
    return note.cause in ("weights", "definition") and note.kind != "cancelled"


def _opaque_finding(change: Changed, place: Place, region: int) -> Finding:
    message = f"{short_name(place.op)} no longer computes what it did in the reference."
    return Finding(
        "definition", message, place, change.golden.place, fix=_UPDATE, evidence=change.evidence, region=region
    )


def _with_advice(finding: Finding) -> Finding:
    """A fix that names a flag is one for `compare`."""
    fix = finding.fix or ""
    if "--sync-weights" in fix:
        fix = "The model needs the same weights in every run: load a checkpoint, or set a seed."
    return replace(finding, fix=f"{'' if '--' in fix else fix} {_UPDATE}".strip())
