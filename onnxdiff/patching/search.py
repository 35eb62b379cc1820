"""Try the findings' edits one at a time, and keep each that removes its finding and adds none."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding, ReportData
from onnxdiff.core.survey import Line, Survey
from onnxdiff.patching.diff import changed_lines
from onnxdiff.patching.port import Port
from onnxdiff.patching.rewrites import rewrites

MOST_COMPARISONS = 60
_MOST_FOR_A_FINDING = 8
_Changes = list[tuple[str, range, list[bytes], list[bytes]]]


@dataclass(frozen=True)
class Compared:
    """One comparison of the port, as it is or patched."""

    report: ReportData
    findings: tuple[Finding, ...]
    """One for each claim that differs or was waived, before any grouping."""
    survey: Survey


@dataclass(frozen=True)
class Found:
    old: Mapping[str, bytes]
    new: Mapping[str, bytes]
    """By real path, the files that change."""
    last: Compared
    """Of exactly these texts."""
    edits: int
    exhausted: bool
    """Some edits were not tried."""


Compare = Callable[[Mapping[str, bytes]], Compared | None]
"""Compares the port with these texts in place of its files'. None if it cannot be built or run so."""


def find_patch(first: Compared, compare: Compare, of_reference: Collection[str]) -> Found:
    """The files `of_reference` are left alone, since an edit there could change what the port is compared with."""
    originals = {file: Path(file).read_bytes() for file in first.survey.files.difference(of_reference)}
    now, texts, kept, comparisons = first, dict(originals), 0, 0
    tried: dict[str, int] = {}  # Each edit, with how many had been kept at its last try.

    def changed(files: Mapping[str, bytes]) -> dict[str, bytes]:
        return {file: text for file, text in files.items() if text != originals[file]}

    def in_turn() -> Iterator[tuple[Finding, dict[str, bytes], _Changes]]:
        """An edit that failed comes again last, since the fault that was in its way may be gone by now."""
        again = []
        for finding, candidate in _candidates(now, texts):
            changes = [(file, *x) for file, text in candidate.items() for x in changed_lines(texts[file], text)]
            if repr(changes) in tried:
                again.append((finding, candidate, changes))
            else:
                yield finding, candidate, changes
        yield from (each for each in again if tried[repr(each[-1])] < kept)

    while True:
        for finding, candidate, changes in in_turn():
            if comparisons == MOST_COMPARISONS:
                return Found(originals, changed(texts), now, kept, exhausted=True)
            comparisons += 1
            tried[repr(changes)] = kept
            edited = {(file, line) for file, lines, _, _ in changes for line in lines}
            if (after := compare(changed(texts | candidate))) and _improves(now, after, finding, edited):
                now, texts, kept = after, texts | candidate, kept + 1
                break
        else:
            return Found(originals, changed(texts), now, kept, exhausted=False)


def _candidates(now: Compared, texts: Mapping[str, bytes]) -> Iterator[tuple[Finding, dict[str, bytes]]]:
    port, shown = Port(now.survey, texts), set(map(_identity, now.report.findings))

    def of(finding: Finding) -> Iterator[dict[str, bytes]]:
        seen: list[dict[str, bytes]] = [{}]
        for rewrite in (rewrite for edit in finding.edits for rewrite in rewrites(edit, port)):
            if (candidate := port.rewritten(rewrite)) not in seen:
                seen.append(candidate)
                yield candidate

    for finding in now.findings:
        if _identity(finding) in shown:
            yield from ((finding, candidate) for candidate in islice(of(finding), _MOST_FOR_A_FINDING))


def _improves(before: Compared, after: Compared, target: Finding, edited: Collection[Line]) -> bool:
    was, now = (Counter(map(_identity, each.findings)) for each in (before, after))
    if now[_identity(target)] >= was[_identity(target)]:
        return False
    # A finding also goes where its calls can no longer be judged.
    judged = _judged(before.report)
    if not judged <= _judged(after.report):
        return False

    def was_hidden(finding: Finding) -> bool:
        """Trials and later phases wait for the forward pass, and nothing behind a crash is judged."""
        own = finding.a
        if not (own or finding.b) or (own and (os.path.realpath(own.file or ""), own.line) in edited):
            return False
        if finding.trial:
            return finding.trial != target.trial
        if finding.phase != "forward":
            return target.phase == "forward"
        return finding.b not in judged if finding.b else _judged(after.report) > judged

    return all(was_hidden(each) for each in after.findings if now[_identity(each)] > was[_identity(each)])


def _identity(finding: Finding) -> object:
    """The reference's place, since an edit moves the port's lines and changes its calls."""
    return finding.phase, finding.b or (finding.a and (finding.a.module, finding.a.op))


def _judged(report: ReportData) -> set[Place]:
    """The reference's calls."""
    return {place for region in report.regions if region.result != "not judged" for place in region.b}
