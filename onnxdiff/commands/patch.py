"""`compare --patch`: compare, search for the edits that remove the findings, and write those as a diff."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from typing import Any

from onnxdiff.commands.options import Request
from onnxdiff.core.claims import Waived
from onnxdiff.core.files import replacing, shown_path
from onnxdiff.core.report import Patch, ReportData, SideName
from onnxdiff.core.result import Result
from onnxdiff.core.survey import Survey
from onnxdiff.patching.diff import folder_for, unified_diff
from onnxdiff.patching.search import Compared, find_patch
from onnxdiff.sides.keeping import Keeper, Outdated
from onnxdiff.sides.names import ModelSource
from onnxdiff.sides.patched import survey_of_side
from onnxdiff.sides.side import Side

_LEAST_SECONDS, _PATIENCE = 120.0, 10


def with_patch(request: Request, run: Callable[[Request], Result], report_of: Callable[[Result], ReportData]) -> Result:
    """The result of the port as it is, with what the patch makes of it."""
    path, surveys, attempts = request.options.patch, dict[SideName, Survey](), count(1)
    assert path is not None

    def look_at(sides: Mapping[SideName, Side]) -> None:
        for name, side in sides.items():
            if side.live:
                surveys[name] = side.perform(survey_of_side, "listing the model's source files")

    def compared(result: Result) -> Compared:
        counting = (x for x in result.claims if x.differs or isinstance(x.status, Waived))
        return Compared(report_of(result), tuple(x.finding for x in counting if x.finding), surveys["a"])

    def compare(texts: Mapping[str, bytes]) -> Compared | None:
        request.progress(f"Trying edit {next(attempts)} of the patch")
        # An edit can break the port in any way, and is then not kept.
        with suppress(Exception):
            return compared(_with_a_new_port(_with_texts(again, texts), run))
        return None

    with closing(Keeper(request.keeper)) as keeper:
        # What --watch keeps is of the port as it is, so the edits have workers of their own.
        request = replace(request, look_at=look_at, keeper=request.keeper or keeper)
        outputs: dict[str, Any] = dict.fromkeys(("reproducers", "save_onnx", "save_weights", "save_map"))
        start = time.monotonic()
        result = run(_with_texts(request, {}))
        # An edit can make a loop endless.
        timeout = request.options.timeout or max(_LEAST_SECONDS, _PATIENCE * (time.monotonic() - start))
        options = replace(request.options, details=False, timeout=timeout, **outputs)
        again = replace(request, options=options, progress=lambda step: None, keeper=keeper, settled=None)
        if "a" not in surveys:  # The file opens a session, and so has no calls to edit.
            surveys["a"] = Survey("", frozenset(), {}, {})
        of_reference = surveys["b"].files if "b" in surveys else frozenset()
        # What B runs by its path, as with `runpy`, is none of its modules.
        if request.keeper and (worker := request.keeper.workers.get("b")):
            of_reference |= frozenset(map(os.path.realpath, worker.notes.read))
        found = find_patch(compared(result), compare, of_reference)
    folder = folder_for(found.new)
    with replacing(path) as draft:
        draft.write_bytes(unified_diff(found.old, found.new, folder))
    last, shared = found.last.report, sorted(map(shown_path, found.last.survey.files & of_reference))
    patch = Patch(str(path), shown_path(folder), found.edits, last.verdict, last.findings, (*shared,), found.exhausted)
    return replace(result, patch=patch)


def _with_a_new_port(request: Request, run: Callable[[Request], Result]) -> Result:
    """B keeps its worker and its recording, where that is possible."""
    assert request.keeper is not None
    while True:
        request.keeper.rest(spares=False)
        request.keeper.drop_outdated(also=["a"])
        with suppress(Outdated):
            return run(request)


def _with_texts(request: Request, texts: Mapping[str, bytes]) -> Request:
    port = request.subjects["a"]
    assert isinstance(port.model, ModelSource)
    return replace(request, subjects={**request.subjects, "a": replace(port, model=replace(port.model, patched=texts))})
