"""The pipeline of `search`: have a worker visit each source in turn, and make a claim of each confirmed defect."""

import random
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from pathlib import Path

from onnxdiff.commands.acceptance.entries import Entry
from onnxdiff.commands.acceptance.policy import Policy
from onnxdiff.commands.options import Request
from onnxdiff.commands.validation import replaced_files
from onnxdiff.core.claims import CALLS, GRADIENTS, Agrees, Claim, Differs
from onnxdiff.core.inputs import plain
from onnxdiff.core.operations import short_name
from onnxdiff.core.patterns import covers
from onnxdiff.core.place import Place
from onnxdiff.core.report import Coverage, Fault, Finding, RegionResult, SideSummary
from onnxdiff.core.result import Result, claimed, unknown
from onnxdiff.core.scratch import scratch_folder
from onnxdiff.core.text import counted, listed
from onnxdiff.diagnose.diagnosis import diagnose
from onnxdiff.errors import OnnxdiffError, short_reason
from onnxdiff.reproducers.writing import Witnesses, write_call_reproducers
from onnxdiff.searching import visit
from onnxdiff.searching.cases import function_of
from onnxdiff.searching.defects import Defect, Key
from onnxdiff.searching.forking import Limits
from onnxdiff.sides.process import WorkerDied, WorkerProcess

_MINUTES = 10.0
_LIMITS, _LIMITS_FOR_A_MODEL = Limits(seconds=2, gibibytes=4), Limits(seconds=30, gibibytes=8)
_NO_TURN, _NO_VALID_CASE = "the search ended before its turn", "no valid case ran for it"


@dataclass
class _Progress:
    """What a search has so far, and so keeps when it is stopped."""

    environment: dict[str, str] = field(default_factory=dict)
    sources: dict[int, Sequence[Place]] = field(default_factory=dict)
    """Those that were chosen, each with its chosen places."""
    unjudged: dict[int, str] = field(default_factory=dict)
    """Those of a model that have given no valid case, and why."""
    visits: int = 0
    cases: int = 0
    valid: Counter[Place] = field(default_factory=Counter)
    defects: dict[Key, Defect] = field(default_factory=dict)
    stopped: str | None = None
    untried: list[str] = field(default_factory=list)
    """The patterns of `--only` for which no valid case has run."""


def run_search(request: Request, policy: Policy) -> Result:
    progress, options = _Progress(), request.options
    subject = request.subjects["a"]
    with scratch_folder() as folder:
        worker = WorkerProcess(folder, timeout=None, verbose=options.verbose, python=subject.python, forks=True)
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
    result, witnesses = _result(progress, policy, subject.name, options.seed, not request.searches_framework)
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
    sources, progress.environment = worker.ask("run", partial(visit.start, settings), "collecting the seeds")
    progress.sources, progress.untried = _chosen(sources, options.only, subject.name), list(options.only)
    if framework is None:
        progress.unjudged = {at: sources[at].left_out or _NO_TURN for at in progress.sources}
    places, barren = [each.places[0] for each in sources], set[int]()
    chosen = [at for at in progress.sources if not sources[at].left_out]
    for source, draws in _visits(places, chosen, barren, options.seed, options.rounds):
        known = {key: bool(defect.changes) for key, defect in progress.defects.items()}
        visited = worker.ask("run", partial(visit.visit, source, draws, known), "searching")
        progress.defects |= {each.key: each for each in visited.defects}
        progress.valid += visited.valid
        progress.cases += visited.cases
        progress.visits += 1
        if source in visited.judged:
            progress.unjudged.pop(source, None)
            progress.untried = [x for x in progress.untried if not any(covers(x, y) for y in sources[source].places)]
        else:
            barren.add(source)
            if source in progress.unjudged:
                progress.unjudged[source] = _NO_VALID_CASE
        request.progress(f"{progress.cases:,} cases, {counted(len(progress.defects), 'fault')}: {places[source].op}")
        if time.monotonic() > deadline:
            # A framework is only ever sampled, but a match for a model speaks of all its calls.
            if framework is None and (left := len(chosen) - progress.visits) > 0:
                progress.stopped = f"The time ran out before {left} of the model's calls had a turn. Raise --minutes."
            return


def _chosen(sources: Sequence[visit.Described], only: Sequence[str], name: str) -> dict[int, Sequence[Place]]:
    for pattern in only:
        if not any(covers(pattern, place) for source in sources for place in source.places):
            raise OnnxdiffError(f"--only {pattern} matches nothing in {name}. Name a function, as in --only '*norm*'.")
    named = ([x for x in source.places if not only or any(covers(y, x) for y in only)] for source in sources)
    return {at: places for at, places in enumerate(named) if places}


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


def _result(progress: _Progress, policy: Policy, name: str, seed: int, of_model: bool) -> tuple[Result, Witnesses]:
    named = _named(progress.defects.values(), policy)
    own = [place for places in progress.sources.values() for place in places] if of_model else []
    doubts = {place: why for source, why in progress.unjudged.items() for place in progress.sources[source]}
    others = {*progress.valid, *(place for place, _ in named)}
    regions = list(dict.fromkeys([*own, *sorted(others, key=lambda x: (x.op, x.module, x.file or "", x.line or 0))]))

    claims: list[Claim] = []
    for (place, fault), defect in named.items():
        phase = defect.key.phase
        about, status = (CALLS if phase == "forward" else GRADIENTS,), Differs(defect.witness)
        found = claimed(Claim(about, status, "forward" if phase == "forward" else "backward", regions.index(place)))
        beside = [x.key for (at, _), x in named.items() if at == place and x.key.phase == phase and x is not defect]
        claims += found.diagnosed(diagnose(found)).reworded(partial(_worded, defect, place, fault, beside)).claims
    witnesses: Witnesses = {key: defect.witness for key, defect in named.items()}

    valid, functions = progress.valid.total(), {function_of(place.op) for place in progress.valid}
    message = (
        f"The search ran {valid:,} valid cases of {progress.cases:,}, on {counted(len(functions), 'function')}, "
        f"with --seed {seed}. "
        f"It took {counted(progress.visits, 'turn')} among {counted(len(progress.sources), 'source')} of seeds."
    )
    result = Result(
        tuple(claims),
        notes=(Finding("rounding", f"{message} {progress.stopped or ''}".strip()),),
        regions=tuple(_region(place, doubts.get(place)) for place in regions),
        coverage=Coverage(calls={"a": valid}),
        sides={"a": SideSummary(name, progress.environment)},
    )
    if progress.stopped or not valid:
        return result + unknown(CALLS, "The search did not finish." if valid else "No valid case ran."), witnesses
    if progress.untried:
        return result + unknown(CALLS, f"No valid case ran for --only {listed(progress.untried)}."), witnesses
    if missed := [short_name(place.op) for place, why in doubts.items() if why == _NO_VALID_CASE]:
        return result + unknown(CALLS, f"No valid case ran for the model's {listed(sorted({*missed}))}."), witnesses
    return result + claimed(Claim((CALLS,), Agrees("the other cases pass the tests"))), witnesses


def _region(place: Place, doubt: str | None) -> RegionResult:
    return RegionResult((place,), (), "not judged" if doubt else "rounding", reason=doubt)


def _named(defects: Collection[Defect], policy: Policy) -> dict[tuple[Place, str], Defect]:
    """By place and fault. A defect has one place under all its spellings: the accepted one, or else the first."""
    entries = {x.key: entry for x in defects for entry in policy.entries if _accepts(entry, x)}
    first: dict[object, Place] = {}
    named = {}
    # Of a function's defects a finding shows the first: one that needs no mutation, or else the least.
    for defect in sorted(defects, key=lambda x: (x.key.function, x.key.phase, bool(x.changes), len(x.key.needs))):
        key, place = defect.key, defect.witness.call.place
        if entry := entries.get(key):
            if (place.module, place.op) != (entry.module, entry.op):
                place = Place(entry.module, entry.op or "", None, None)
            # An entry covers one line, and its defects may have been met on several.
            named[first.setdefault(entry, place), entry.fault or key.name] = defect
        elif not any(each.explains(key) for each in entries):
            # Had that one come first, this would not have been looked at.
            named[first.setdefault((key.function, key.phase), place), key.name] = defect
    return named


def _accepts(entry: Entry, defect: Defect) -> bool:
    """One file may accept defects of both frameworks, and these share many names."""
    op, key = entry.op or "", defect.key
    own = (defect.witness.call.place.op.partition(".")[0], key.function, key.phase, "kernel")
    same_function = (op.partition(".")[0], function_of(op), entry.phase, entry.cause) == own
    # `check` names a fault by the test that failed.
    return same_function and entry.fault in (None, key.name, defect.witness.fault)


def _worded(defect: Defect, place: Place, fault: str, beside: Sequence[Key], finding: Finding) -> Finding:
    changes = "; ".join(defect.changes) or "no mutation"
    lines = [
        finding.evidence,
        f"The case was reduced from {defect.origin}, with {changes}.",
        f"The defect: {defect.key.name}.",
    ]
    if defect.may_be_clipped:
        message = f"On large values the result and the gradient of {short_name(place.op)} contradict each other."
        finding = replace(finding, message=f"{message} Either the result is clipped, or the gradient is wrong.")
    lines += [f"This function also has: {key.name}." for key in beside]
    return replace(finding, a=place, evidence="\n".join(filter(None, lines)), faults=(Fault(fault),))
