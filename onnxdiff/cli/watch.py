"""`compare --watch`: run again whenever a file that the run has read changes."""

import linecache
import os
import sysconfig
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from importlib import invalidate_caches
from pathlib import Path
from typing import Any, NoReturn

import watchfiles

from onnxdiff.cli.run import deliver, named_files, request_of
from onnxdiff.cli.status import show_error
from onnxdiff.commands.validation import validate
from onnxdiff.core.files import shown_path
from onnxdiff.core.report import ReportData
from onnxdiff.core.text import counted, listed, printable
from onnxdiff.report.changes import changes
from onnxdiff.sides.file_notes import Notes, Stamp, changed_since, stamp
from onnxdiff.sides.keeping import Keeper, Outdated
from onnxdiff.sides.subject import subject
from onnxdiff.verify.settled import Settled

WAITING = "Waiting for an edit. Ctrl-C ends."
_MILLISECONDS_BETWEEN_CHECKS = 1000
# Native code opens such files, and nobody hears that. One beside a model's files may have been read.
_READ_NATIVELY = frozenset(
    ".bin .gguf .h5 .hdf5 .jpeg .jpg .mat .onnx .pdiparams .pdmodel .png .pt .pt2 .pth .so .wav".split()  # noqa: SIM905
)


def watch(given: Mapping[str, Any]) -> NoReturn:
    validate(request_of("compare", given))  # No edit can correct the command line.
    settled, last = Settled(), None
    with closing(Keeper()) as keeper:
        while True:
            began, named = time.time_ns(), _stamps([*named_files(given), *_model_files(given)])
            report = _run(given, keeper, settled)
            if report is not None and last is not None:
                _say("", *changes(last, report))
                _say(_effort(report, settled, (time.time_ns() - began) / 1e9))
            last = last if report is None else report
            edited = _wait(given, keeper, named, failed_since=began if report is None else None)
            _say("", f"--- {listed([*map(shown_path, edited)], 3)} changed ---", "")


def _run(given: Mapping[str, Any], keeper: Keeper, settled: Settled) -> ReportData | None:
    """None after an error, which has been shown."""
    linecache.clearcache()
    invalidate_caches()
    settled.spared = {}
    while True:
        read = _read([worker.notes for worker in keeper.workers.values()])
        unheard = _unheard(_own_folders(read), _READ_NATIVELY, read)
        keeper.drop_outdated([x for x, y in keeper.workers.items() if any(changed_since(z, y.began) for z in unheard)])
        try:
            return deliver(replace(request_of("compare", given), keeper=keeper, settled=settled), given)
        except Outdated:
            keeper.rest(spares=False)
        except Exception as error:
            show_error(error, verbose=given["verbose"])
            return None


def _effort(report: ReportData, settled: Settled, seconds: float) -> str:
    regions = len(report.regions)
    return f"Judged {regions - sum(settled.spared.values())} of {counted(regions, 'region')} again, in {seconds:.1f} s."


def _wait(given: Mapping[str, Any], keeper: Keeper, named: Mapping[str, Stamp], failed_since: int | None) -> list[str]:
    """Gives the files that have changed since the run read them, which may have been before it ended."""
    keeper.rest()
    ended, notes = time.time_ns(), [worker.notes for worker in keeper.workers.values()]
    # A model that writes to a file would otherwise start itself again and again.
    written = {file for each in notes for file in each.written}
    read = _read(notes)
    folders = _own_folders([*named, *read])

    def edited() -> list[str]:
        now = _stamps([*map(Path, named), *named_files(given)])
        files = [file for file in now if named.get(file) != now[file]]
        files += [file for each in notes for file in each.changed()]
        files += [file for file in _unheard(folders, _READ_NATIVELY, read) if changed_since(file, ended)]
        if failed_since:  # A module that could not be found may have been written since.
            files += [file for file in _unheard(folders, {".py"}, read) if changed_since(file, failed_since)]
        return [file for file in dict.fromkeys(files) if file not in written or changed_since(file, ended)]

    _say("", WAITING)
    return _first(edited, folders)


def _first(edited: Callable[[], list[str]], folders: set[Path]) -> list[str]:
    """Folders are watched, since many editors save by renaming. The regular check covers the libraries' files."""
    events = watchfiles.watch(
        *folders, watch_filter=None, recursive=False, rust_timeout=_MILLISECONDS_BETWEEN_CHECKS, yield_on_timeout=True
    )
    with closing(events):
        while not (files := edited()):
            next(events)
    return files


def _model_files(given: Mapping[str, Any]) -> Iterator[Path]:
    """Such as an ONNX file's external data. Finding them can mean reading a large file, so it is done once a run."""
    for name in (given["a"], given["b"]):
        with suppress(Exception):  # The run says what is wrong with it.
            yield from subject(name, None).files


def _stamps(files: Iterable[Path]) -> dict[str, Stamp]:
    return {str(file.absolute()): stamp(file) for file in files}


def _read(notes: Sequence[Notes]) -> set[str]:
    return {file for each in notes for file in each.read}


def _unheard(folders: Iterable[Path], suffixes: Container[str], read: Container[str]) -> list[str]:
    files = (file for folder in folders for file in folder.glob("[!.]*") if file.suffix in suffixes)
    return [file for file in map(str, files) if file not in read]


def _own_folders(files: Iterable[str]) -> set[Path]:
    """The working directory, and the folders of those files that belong to no library."""
    standard = sysconfig.get_path("stdlib")
    own = (file for file in files if "-packages/" not in file and not file.startswith(standard))
    return {folder for folder in {Path.cwd(), *(Path(file).parent for file in own)} if os.access(f"{folder}/", os.R_OK)}


def _say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)
