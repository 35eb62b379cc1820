"""The pipeline of `--reproducers`: set up, shrink, write, run, and keep what shows its finding."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.claims import Witness
from onnxdiff.core.files import shown_path
from onnxdiff.core.place import Place
from onnxdiff.core.regions import Region
from onnxdiff.core.report import Finding, SideName
from onnxdiff.core.result import Result
from onnxdiff.errors import NotEvaluable, short_reason
from onnxdiff.reproducers.bug_report import BUG_REPORT, bug_report
from onnxdiff.reproducers.drafting import first_that_shows
from onnxdiff.reproducers.finite_differences import of_derivative
from onnxdiff.reproducers.folder import is_taken, publish, retire_earlier, scratch_in
from onnxdiff.reproducers.forward import of_call, of_regions
from onnxdiff.reproducers.one_call import of_inconsistency
from onnxdiff.reproducers.optimizers import of_steps
from onnxdiff.reproducers.random_calls import of_draws
from onnxdiff.reproducers.scene import NoReproducer, Scene
from onnxdiff.reproducers.script import DATA, SCRIPT, Draft
from onnxdiff.reproducers.spans import around_places
from onnxdiff.reproducers.training import of_gradients, of_state
from onnxdiff.reproducers.verification import verified_scripts
from onnxdiff.sides.side import Side
from onnxdiff.verify.experiment import on_same_weights
from onnxdiff.verify.forward import Forward
from onnxdiff.verify.gradients.groups import GradientContext
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.randomness import differing_dropout, draws_freely
from onnxdiff.verify.single.backward import GradientAuditFails
from onnxdiff.verify.single.forward import AuditFails
from onnxdiff.verify.single.invariants import Inconsistent

Progress = Callable[[str], None]
Witnesses = Mapping[tuple[Place | None, str], Witness]
"""By a finding's place and the name of its fault."""
Drafter = Callable[[Finding, int], Draft]

# Crops to try for a finding. One fault in a hundred places gets the full search only in the first few.
_ATTEMPTS, _ATTEMPTS_FOR_REPEATS, _FIRST_OF_A_KIND = 80, 8, 3


def write_reproducers(
    forward: Forward,
    result: Result,
    folder: Path,
    progress: Progress,
    sides: Mapping[SideName, Side],
) -> Result:
    """For `compare`. Adds a note for each finding that got none."""
    models, shown = forward.models, forward.shown
    faulty = {shown[each.region].index for each in result.findings if each.region is not None}

    def scenes(finding: Finding, region: Region) -> Iterator[Scene]:
        if finding.phase == "forward":
            span = around_places(models, region, finding)
            if len(span) > 1 and span & faulty <= {region.index}:
                yield from of_regions(models, span, finding)
            yield from of_regions(models, {region.index}, finding)
        elif finding.phase == "state":
            yield from of_state(models, region)
        else:
            unit = {region.index}.union(*(group for group in forward.known.groups if region.index in group))
            yield from of_gradients(GradientContext(on_same_weights(models)), unit)

    def draft(finding: Finding, attempts: int) -> Draft:
        if finding.phase == "step":
            return of_steps(models, sides, len(result.steps))
        region = _first_unequal(models, finding) if finding.region is None else shown[finding.region]
        if region is None:
            raise NoReproducer("it lies in no single region of the models")
        if finding.phase == "forward" and (draws_freely(region) or differing_dropout(forward.fresh.plain, region)):
            return of_draws(models, region)
        return first_that_shows(finding, scenes(finding, region), attempts)

    return _write(result, draft, folder, progress)


def write_call_reproducers(
    result: Result, witnesses: Witnesses, folder: Path, progress: Progress, python: Path | None = None
) -> Result:
    """For `check` and `search`: the call at fault against itself, float64 values, its export or its derivative."""

    def draft(finding: Finding, attempts: int) -> Draft:
        if finding.cause == "runtime":
            raise NoReproducer("only ONNX Runtime shows it, and a reproducer imports only NumPy and the framework")
        match witnesses.get((finding.a, finding.faults[0].name)) if finding.faults else None:
            case GradientAuditFails() as witness:
                return of_derivative(witness)
            case Inconsistent() as witness:
                return of_inconsistency(witness)
            case AuditFails(side, call):
                return first_that_shows(finding, of_call(side, call), attempts)
        raise NoReproducer("it lies in no single call of the model")

    return _write(result, draft, folder, progress, python)


def _first_unequal(models: ModelPair, finding: Finding) -> Region | None:
    """The layer that the finding about independent initialisation points to."""
    for region in models.regions if finding.cause == "weights" else ():
        if any(pair.a.call.place == finding.a for pair in models.unequal_weights(region)):
            return region
    return None


def _write(result: Result, drafter: Drafter, folder: Path, progress: Progress, python: Path | None = None) -> Result:
    reasons: dict[int, str] = {}
    drafts: dict[Path, Draft] = {}
    kinds: Counter[tuple[str, str | int]] = Counter()
    with scratch_in(folder) as scratch:
        for number, finding in enumerate(result.findings, 1):
            progress(f"Writing the reproducers: {number} of {len(result.findings)}")
            kinds[kind := (finding.cause, finding.kind or number)] += 1
            try:
                if is_taken(target := folder / str(number)):
                    raise NoReproducer(f"{shown_path(target)} was edited or holds something else, so it was kept")
                draft = drafter(finding, _ATTEMPTS if kinds[kind] <= _FIRST_OF_A_KIND else _ATTEMPTS_FOR_REPEATS)
                _save(draft, finding, scratch / str(number))
                drafts[scratch / str(number)] = draft
            except (NoReproducer, NotEvaluable) as error:
                reasons[number] = str(error)
            except OSError:
                raise
            except Exception as error:  # The findings are known by now, and must not be lost over a script.
                reasons[number] = f"writing it failed with {short_reason(error)}"
        progress("Running the reproducers")
        outcomes = verified_scripts({path: draft.expected for path, draft in drafts.items()}, python)
        retire_earlier(folder, scratch)
        for path, outcome in outcomes.items():
            if isinstance(outcome, str):
                reasons[int(path.name)] = outcome
                continue
            if text := bug_report(result.findings[int(path.name) - 1], drafts[path], outcome):
                (path / BUG_REPORT).write_text(text, encoding="utf-8")
            publish(path, folder)
    notes = (_note(number, result.findings[number - 1], reasons[number]) for number in sorted(reasons))
    return replace(result, notes=(*result.notes, *notes))


def _save(draft: Draft, finding: Finding, folder: Path) -> None:
    folder.mkdir()
    (folder / SCRIPT).write_text(draft.script(finding), encoding="utf-8")
    arrays: dict[str, Any] = draft.data()
    np.savez(folder / DATA, **arrays)


def _note(number: int, finding: Finding, reason: str) -> Finding:
    message = f"Finding {number} has no reproducer: {reason.rstrip('.')}."
    return Finding("unexplained", message, finding.a, finding.b, finding.phase, kind=f"no reproducer: {reason}")
