"""The pipeline of `--reproducers`: stage, shrink, write, run, and keep what shows its finding."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.audit.audited import Audited
from onnxdiff.capture.autograd import Differentiate
from onnxdiff.errors import NotEvaluable
from onnxdiff.files import shown_path
from onnxdiff.judge.bench import Bench, Setup
from onnxdiff.judge.forward import Judgement
from onnxdiff.match.regions import Region
from onnxdiff.report.model import Finding, Report, SideName
from onnxdiff.reproducers.bug_report import BUG_REPORT, bug_report
from onnxdiff.reproducers.experiment import Experiment, NoReproducer
from onnxdiff.reproducers.folder import drafting, is_taken, retire_earlier
from onnxdiff.reproducers.measuring import Measurement
from onnxdiff.reproducers.rehearsal import failures
from onnxdiff.reproducers.script import DATA, SCRIPT, script, script_data
from onnxdiff.reproducers.shrinking import shrunk
from onnxdiff.reproducers.staging import of_call, of_region
from onnxdiff.reproducers.staging_training import of_gradients, of_state
from onnxdiff.training.groups import Workshop

Progress = Callable[[str], None]
Stager = Callable[[Finding], Iterator[Experiment]]

# Crops to try for a finding. One fault in a hundred places gets the full search only in the first few.
_TRIALS, _TRIALS_FOR_REPEATS, _FIRST_OF_A_KIND = 80, 8, 3


def write_reproducers(
    bench: Bench,
    judgement: Judgement,
    report: Report,
    folder: Path,
    progress: Progress,
    differentiate: Mapping[SideName, Differentiate] | None = None,
) -> Report:
    """For `compare`. Gives the report with a note for each finding that got none. Gradients need `differentiate`."""
    shown = [region for region in bench.regions if not region.is_input or region.index in judgement.rulings.faults]
    merged = {index for group in judgement.rulings.merged for index in group}

    def experiments(finding: Finding) -> Iterator[Experiment]:
        region = _first_unequal(bench, finding) if finding.region is None else shown[finding.region]
        if finding.phase == "step" or region is None:
            raise NoReproducer("it lies in no single region of the models")
        if finding.phase == "forward":
            return of_region(bench, region, finding)
        if region.index in merged:
            raise NoReproducer("it spans several regions, which agree only as a whole")
        if finding.phase == "state":
            return of_state(bench, region)
        if differentiate is None:
            raise NoReproducer("the sides cannot take gradients here")
        return of_gradients(Workshop(bench, Setup(borrow=True), differentiate), region)

    return _write(report, experiments, folder, progress)


def write_check_reproducers(audited: Audited, report: Report, folder: Path, progress: Progress) -> Report:
    """For `check`: the call at fault against stored float64 values."""

    def experiments(finding: Finding) -> Iterator[Experiment]:
        if finding.cause == "runtime":
            raise NoReproducer("only ONNX Runtime shows it, and a reproducer imports only NumPy and the framework")
        if finding.phase != "forward" or finding.region is None:
            raise NoReproducer("only a forward call has float64 reference values to store")
        return of_call(audited, audited.capture.calls[finding.region])

    return _write(report, experiments, folder, progress)


def _first_unequal(bench: Bench, finding: Finding) -> Region | None:
    """The layer that the finding about independent initialisation points to."""
    for region in bench.regions if finding.cause == "weights" else ():
        if any(pair.a.call.place == finding.a for pair in bench.unequal_weights(region)):
            return region
    return None


def _write(report: Report, experiments: Stager, folder: Path, progress: Progress) -> Report:
    reasons: dict[int, str] = {}
    drafts: dict[Path, Measurement] = {}
    kinds: Counter[tuple[str, str | int]] = Counter()
    with drafting(folder) as scratch:
        for number, finding in enumerate(report.findings, 1):
            progress(f"Writing the reproducers: {number} of {len(report.findings)}")
            kinds[kind := (finding.cause, finding.kind or number)] += 1
            trials = _TRIALS if kinds[kind] <= _FIRST_OF_A_KIND else _TRIALS_FOR_REPEATS
            try:
                if is_taken(target := folder / str(number)):
                    raise NoReproducer(f"{shown_path(target)} holds something else, which was left as it is")
                drafts[scratch / str(number)] = _draft(finding, experiments(finding), trials, scratch / str(number))
            except (NoReproducer, NotEvaluable) as error:
                reasons[number] = str(error)
        progress("Running the reproducers")
        reasons |= {int(draft.name): reason for draft, reason in failures(drafts).items()}
        retire_earlier(folder, scratch)
        for draft in drafts:
            if int(draft.name) not in reasons:
                draft.rename(folder / draft.name)
    notes = (_note(number, report.findings[number - 1], reasons[number]) for number in sorted(reasons))
    return replace(report, notes=(*report.notes, *notes))


def _draft(finding: Finding, candidates: Iterator[Experiment], trials: int, folder: Path) -> Measurement:
    found = next(filter(None, (shrunk(candidate, trials) for candidate in candidates)), None)
    if found is None:
        raise NoReproducer("one run of its calls alone shows no difference beyond rounding")
    texts = {SCRIPT: script(finding, *found), BUG_REPORT: bug_report(finding, *found)}
    folder.mkdir()
    for name, text in texts.items():
        if text:
            (folder / name).write_text(text, encoding="utf-8")
    arrays: dict[str, Any] = script_data(*found)
    np.savez(folder / DATA, **arrays)
    return found[1]


def _note(number: int, finding: Finding, reason: str) -> Finding:
    message = f"Finding {number} has no reproducer: {reason.rstrip('.')}."
    return Finding("unexplained", message, finding.a, finding.b, finding.phase, kind=f"no reproducer: {reason}")
