"""`--reference`: hold a model against its golden run. The model is side a, and the golden run side b."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from onnxdiff.commands.compare import compare_runs
from onnxdiff.commands.golden_substitutes import Changed, Substitutes
from onnxdiff.commands.options import Request
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import Observable, Unknown
from onnxdiff.core.mode import LOSS, output_name
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place
from onnxdiff.core.report import Fault, Finding, RegionResult, SideName
from onnxdiff.core.result import Result, doubted, observed
from onnxdiff.core.text import listed
from onnxdiff.core.views import View, view_of
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.match.outputs import pair_outputs
from onnxdiff.report.wording import main_place
from onnxdiff.sides.auditing import audited
from onnxdiff.sides.side import Side

_UPDATE = "If the change is meant, pass --update-reference."
_UNCHANGED = Observable("call", "the calls that the reference cannot run again")
_INTERFACE = Observable("output", "the outputs' names, and the weights that did not run")
_OF_AN_AUDIT = ("kernel", "precision", "exporter", "runtime")


def with_golden(own: Result, live: Evaluator, sides: Mapping[SideName, Side], request: Request) -> Result:
    """The model's `own` audit with what the comparison adds to it. Gradients count where both hold them."""
    request.progress("Reading the reference")
    golden = audited(sides["b"], sides["b"].capture())
    if (LOSS in live.capture.outputs) != (LOSS in golden.capture.outputs):
        live, golden = (replace(side, capture=without_loss(side.capture)) for side in (live, golden))
    substitutes = Substitutes(live, golden, recomputed=golden.framework.name == "onnxruntime")
    request = replace(request, options=replace(request.options, details=False))
    compared = compare_runs(
        live, replace(golden, replay=substitutes.replay), request, on_trial={"a": sides["a"]}
    ).result
    added = _with_opaque_changes(_new_in(compared, own), substitutes.changed)
    if request.subjects["b"].kind == "capture":  # An .onnx file keeps neither the names nor the idle weights.
        added += observed(_INTERFACE, _unseen_changes(live.capture, golden.capture))
    return _with_drift(own, added.regions) + added


def _unseen_changes(live: Capture, golden: Capture) -> Iterator[Finding]:
    """What two ports may differ in, and no later version of one model: its callers and its other paths would break."""
    for pair in pair_outputs(live, golden):
        if pair.a and pair.b and pair.path not in golden.outputs:
            old = next(path for path, value in golden.outputs.items() if value == pair.b)
            message = f"The model returns {output_name(pair.path)} where the reference has {output_name(old)}."
            yield Finding("definition", message, fix=_UPDATE)
    read = {name for capture in (live, golden) for call in capture.calls for name in call.inputs}
    idle = (x for x, value in live.values.items() if value.kind == "parameter" and x in golden.values and x not in read)
    if changed := [x for x in idle if not View.has_values_of(view_of(live.tensors, x), view_of(golden.tensors, x))]:
        message = f"Weights that this input does not reach have changed: {listed(changed, 4)}."
        yield Finding("weights", message, fix=_UPDATE)


def _new_in(compared: Result, own: Result) -> Result:
    """What the model's own audit has said is said once, in the audit's words."""
    said = {_identity(item.cause, item.a): item for item in (*own.all_notes, *own.findings)}

    def advised(finding: Finding) -> Finding:
        known = said.get(_identity(finding.cause, finding.a)) if finding.cause in _OF_AN_AUDIT else None
        return replace(known, region=finding.region, faults=finding.faults) if known else _with_advice(finding)

    notes = tuple(note for note in compared.notes if not (note.side and _is_said(note, said)))
    return replace(compared.reworded(advised), notes=notes)


def _with_opaque_changes(result: Result, changes: Sequence[Changed]) -> Result:
    """A comparison lets a small gap pass after a part that it could not judge. A golden run must not."""
    regions, findings, doubt = list(result.regions), [], False
    for change in changes:
        unjudged = [i for i, x in enumerate(regions) if x.result == "not judged" and change.golden.place in x.b]
        if unjudged and change.live:
            findings.append(_opaque_finding(change, change.live.place, unjudged[0]))
            for index in unjudged:
                regions[index] = replace(regions[index], result="definition", excess=change.excess, reason=None)
        elif unjudged:
            doubt = True
    # The substitutes have measured what the regions could not.
    measured = {index for index, region in enumerate(regions) if region is not result.regions[index]}
    claims = tuple(x for x in result.claims if not (x.region in measured and isinstance(x.status, Unknown)))
    result = replace(result, regions=tuple(regions), claims=claims) + observed(_UNCHANGED, findings)
    if doubt or any(isinstance(claim.status, Unknown) for claim in claims):
        message = "The model differs from the reference in a part that could not be judged."
        result += doubted(_UNCHANGED, Finding("unexplained", message, fix=_UPDATE))
    return result


def without_loss(capture: Capture) -> Capture:
    return replace(capture, outputs={path: value for path, value in capture.outputs.items() if path != LOSS})


def _with_drift(own: Result, compared: Sequence[RegionResult]) -> Result:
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


def _is_said(note: Finding, said: Container[tuple[str, ...]]) -> bool:
    """How well a call exports is the audit's business, and says nothing about a change."""
    return note.cause in ("exporter", "runtime") or _identity(note.cause, main_place(note)) in said


def _opaque_finding(change: Changed, place: Place, region: int) -> Finding:
    message = f"{short_name(place.op)} no longer computes what it did in the reference."
    found = Finding("definition", message, place, change.golden.place, fix=_UPDATE, evidence=change.evidence)
    return replace(found, region=region, faults=(Fault("other results", change.excess),))


def _with_advice(finding: Finding) -> Finding:
    """A fix that names a flag is one for `compare`."""
    fix = finding.fix or ""
    if "--sync-weights" in fix:
        fix = "The model needs the same weights in every run: load a checkpoint, or set a seed."
    return replace(finding, fix=f"{'' if '--' in fix else fix} {_UPDATE}".strip())
