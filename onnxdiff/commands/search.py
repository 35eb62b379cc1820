"""The pipeline of `search`: have a worker visit each source in turn, and make a claim of each confirmed defect."""

import random
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from pathlib import Path

from onnxdiff.commands.acceptance.policy import Policy
from onnxdiff.commands.options import Request
from onnxdiff.commands.validation import replaced_files
from onnxdiff.core.claims import CALLS, GRADIENTS, Agrees, Claim, Differs, Witness
from onnxdiff.core.inputs import plain
from onnxdiff.core.patterns import covers
from onnxdiff.core.place import Place
from onnxdiff.core.report import Coverage, Finding, RegionResult, SideSummary
from onnxdiff.core.result import Result, claimed, unknown
from onnxdiff.core.scratch import scratch_folder
from onnxdiff.core.text import counted, listed
from onnxdiff.diagnose.diagnosis import diagnose
from onnxdiff.errors import OnnxdiffError, short_reason
from onnxdiff.reproducers.writing import Witnesses, write_call_reproducers
from onnxdiff.searching import visit
from onnxdiff.searching.cases import function_of
from onnxdiff.searching.forking import Limits
from onnxdiff.sides.process import WorkerDied, WorkerProcess

_MINUTES = 10.0
_LIMITS, _LIMITS_FOR_A_MODEL = Limits(seconds=2, gibibytes=4), Limits(seconds=30, gibibytes=8)


@dataclass
class _Progress:
    """What a search has so far, and so keeps when it is stopped."""

    environment: dict[str, str] = field(default_factory=dict)
    sources: int = 0
    visits: int = 0
    cases: int = 0
    valid: Counter[Place] = field(default_factory=Counter)
    defects: dict[visit.Key, visit.Defect] = field(default_factory=dict)
    stopped: str | None = None
    untried: list[str] = field(default_factory=list)
    """The patterns of `--only` for which no valid case has run."""


def run_search(request: Request, policy: Policy) -> Result:
    progress, options = _Progress(), request.options
    subject = request.subjects["a"]
    with scratch_folder() as folder:
        worker = WorkerProcess(folder, timeout=None, verbose=options.verbose, python=subject.python)
        with closing(worker):
            try:
                _search(worker, request, folder, progress)
            except KeyboardInterrupt:
                if not progress.visits:
                    raise
                progress.stopped = "It was interrupted."
            except WorkerDied as death:
                if not progress.visits:
                    raise OnnxdiffError("\n".join([f"The worker {death}.", *worker.last_words()])) from None
                progress.stopped = f"The worker {death}."
            except Exception as error:
                if not progress.visits:
                    raise
                progress.stopped = f"It ended with an error: {short_reason(error)}"
    result, witnesses = _result(progress, policy, subject.name, options.seed)
    result = policy.apply(result)
    if not options.reproducers:
        return result
    try:
        return write_call_reproducers(result, witnesses, options.reproducers, request.progress, subject.python)
    except KeyboardInterrupt:  # The scripts take minutes, and the search may have taken hours.
        message = "Writing the reproducers was interrupted. Those in the folder may be from an earlier run."
        return result + Result(notes=(Finding("unexplained", message),))


def _search(worker: WorkerProcess, request: Request, folder: Path, progress: _Progress) -> None:
    options, subject, inputs = request.options, request.subjects["a"], plain(request.inputs)
    minutes = options.minutes or (float("inf") if options.rounds else _MINUTES)
    deadline = time.monotonic() + 60 * minutes
    framework = subject.name if request.searches_framework else None
    request.progress("Collecting the seeds")
    if framework is None:
        # Its calls are taken on the CPU. The cases run on the device.
        search_path = [] if subject.python else list(sys.path)
        arguments = (search_path, inputs, "cpu", options.mode, None, replaced_files(request))
        if not worker.ask("load", subject.model, *arguments):
            raise OnnxdiffError(f"{subject.name} opens an exported file, which has no calls to search. Name the model.")
    usual = _LIMITS if framework else _LIMITS_FOR_A_MODEL
    limits = Limits(options.timeout or usual.seconds, options.max_memory or usual.gibibytes)
    (scratch := folder / "examples").mkdir()
    settings = visit.Settings(framework, inputs, subject.device or "cpu", limits, scratch)
    places, progress.environment = worker.ask("run", partial(visit.start, settings), "collecting the seeds")
    chosen = _chosen(places, options.only, subject.name)
    progress.sources, progress.untried = len(chosen), list(options.only)
    barren: set[int] = set()
    for source, draws in _visits(places, chosen, barren, options.seed, options.rounds):
        visited = worker.ask("run", partial(visit.visit, source, draws, set(progress.defects)), "searching")
        progress.defects |= {each.key: each for each in visited.defects}
        progress.valid += visited.valid
        progress.cases += visited.cases
        progress.visits += 1
        if visited.valid:
            progress.untried = [pattern for pattern in progress.untried if not covers(pattern, places[source])]
        else:
            barren.add(source)
        request.progress(f"{progress.cases:,} cases, {counted(len(progress.defects), 'fault')}: {places[source].op}")
        if time.monotonic() > deadline:
            # A framework is only ever sampled, but a match for a model speaks of all its calls.
            if framework is None and (left := len(chosen) - progress.visits) > 0:
                progress.stopped = f"The time ran out before {left} of the model's calls had a turn. Raise --minutes."
            return


def _chosen(places: Sequence[Place], only: Sequence[str], name: str) -> list[int]:
    for pattern in only:
        if not any(covers(pattern, place) for place in places):
            raise OnnxdiffError(f"--only {pattern} matches nothing in {name}. Name a function, as in --only '*norm*'.")
    return [at for at, place in enumerate(places) if not only or any(covers(pattern, place) for pattern in only)]


def _visits(
    places: Sequence[Place], chosen: list[int], barren: set[int], seed: int, rounds: int | None
) -> Iterator[tuple[int, str]]:
    """A source gets the same cases whichever others are chosen, so `--only` finds a defect again.

    One that has given no valid case, such as a random function, is `barren` and gets no further turn.
    """
    for number in islice(count(), rounds):
        if not (left := [source for source in chosen if source not in barren]):
            return
        for source in random.Random(f"{seed} {number}").sample(left, len(left)):
            yield source, f"{seed} {number} {source} {places[source].op}"


def _result(progress: _Progress, policy: Policy, name: str, seed: int) -> tuple[Result, Witnesses]:
    # A defect has one place, whichever of its names it was met under: the accepted one, or else the first.
    accepted = {_identity(x.op, x.phase): x for x in policy.entries if x.op and x.cause == "kernel"}
    places: dict[tuple[str, str], Place] = {}
    defects = progress.defects
    for (function, phase, _), defect in defects.items():
        place = defect.witness.call.place
        entry = accepted.get(_identity(place.op, phase))
        places.setdefault((function, phase), replace(place, op=entry.op or "", module=entry.module) if entry else place)
    regions = sorted({*progress.valid, *places.values()}, key=lambda place: (place.op, place.module, place.line or 0))

    claims: list[Claim] = []
    witnesses: dict[tuple[Place | None, str], Witness] = {}
    for (function, phase, fault), defect in sorted(defects.items(), key=lambda item: item[0][:2]):
        place, is_forward = places[function, phase], phase == "forward"
        about, status = (CALLS if is_forward else GRADIENTS,), Differs(defect.witness)
        found = claimed(Claim(about, status, "forward" if is_forward else "backward", regions.index(place)))
        claims += found.diagnosed(diagnose(found)).reworded(partial(_with_origin, defect, place)).claims
        witnesses[place, fault] = defect.witness

    valid, functions = progress.valid.total(), {function_of(place.op) for place in progress.valid}
    message = (
        f"The search ran {valid:,} valid cases of {progress.cases:,}, on {counted(len(functions), 'function')}, "
        f"with --seed {seed}. "
        f"It took {counted(progress.visits, 'turn')} among {counted(progress.sources, 'source')} of seeds."
    )
    result = Result(
        tuple(claims),
        notes=(Finding("rounding", f"{message} {progress.stopped or ''}".strip()),),
        regions=tuple(RegionResult((place,), (), "rounding") for place in regions),
        coverage=Coverage(calls={"a": valid}),
        sides={"a": SideSummary(name, progress.environment)},
    )
    if progress.stopped or not valid:
        return result + unknown(CALLS, "The search did not finish." if valid else "No valid case ran."), witnesses
    if progress.untried:
        return result + unknown(CALLS, f"No valid case ran for --only {listed(progress.untried)}."), witnesses
    return result + claimed(Claim((CALLS,), Agrees("the other cases pass the tests"))), witnesses


def _identity(op: str, phase: str) -> tuple[str, str, str]:
    """One file may accept defects of both frameworks, and these share many names."""
    return op.partition(".")[0], function_of(op), phase


def _with_origin(defect: visit.Defect, place: Place, finding: Finding) -> Finding:
    changes = f", with {'; '.join(defect.changes)}" if defect.changes else ""
    return replace(finding, a=place, evidence=f"{finding.evidence}\nThe case is {defect.origin}{changes}.")
