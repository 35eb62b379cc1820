"""A distributed job's folder holds one series for each rank, with a file that says how that rank's recording ended."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field

from onnxdiff.core.text import listed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.storage import schema
from onnxdiff.storage.limits import Refused
from onnxdiff.storage.steps import RANK, rank_folder, ranks_in, steps_in

_SILENT = "it died, or is still running"
_LOST_PEER = re.compile(r"gloo|nccl|connection (closed|reset)|DistBackendError|DistNetworkError", re.IGNORECASE)


class RankEntry(schema.Entry):
    rank: schema.Count
    ranks: Annotated[int, Field(ge=1, le=1 << 20)]
    failure: str | None = _SILENT
    """This is what stays on disk unless the rank reaches the end of the recorded block."""


def write_rank(job: Path, entry: RankEntry) -> None:
    folder = rank_folder(job, entry.rank)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / RANK).write_bytes(schema.dump(entry))


def rank_folders(job: Path) -> list[Path]:
    """In order. Refuses a job that is not whole."""
    entries = {rank: _read(rank_folder(job, rank)) for rank in ranks_in(job)}
    sizes = {entry.ranks for entry in entries.values()}
    if len(sizes) != 1 or max(entries) >= min(sizes) or any(rank != each.rank for rank, each in entries.items()):
        raise OnnxdiffError(f"{job} mixes the ranks of several jobs. Record into a new folder.")
    if missing := sorted(set(range(*sizes)) - set(entries)):
        raise OnnxdiffError(
            f"{job} lacks rank {listed(missing)} of {max(sizes)}. Call onnxdiff.record on every rank, and copy the "
            "rank folders of all machines into one folder."
        )
    if failures := {rank: entry.failure for rank, entry in entries.items() if entry.failure}:
        raise OnnxdiffError(f"{_first_to_fail(job, failures)}. Run the job again.")
    folders = [rank_folder(job, rank) for rank in entries]
    steps = [steps_in(folder) for folder in folders]
    for rank, own in enumerate(steps):
        if own != steps[0]:
            raise OnnxdiffError(
                f"The ranks of {job} hold different steps: rank 0 has {listed(steps[0]) or 'none'}, and rank {rank} "
                f"has {listed(own) or 'none'}. Give record the same skip, every and steps on every rank."
            )
    if not steps[0]:
        raise OnnxdiffError(f"{job} holds no steps. onnxdiff.record stores model(x), and not model.forward(x).")
    return folders


def check_recorded(job: Path) -> None:
    """Raise if a rank has stopped recording. Those of other machines may be missing, or still at work."""
    said = {rank: _read(rank_folder(job, rank)).failure for rank in ranks_in(job)}
    if failures := {rank: failure for rank, failure in said.items() if failure and failure != _SILENT}:
        raise OnnxdiffError(f"{_first_to_fail(job, failures)}.")


def _first_to_fail(job: Path, failures: Mapping[int, str]) -> str:
    """When one rank ends, the others lose their connection to it, or the launcher kills them without a word."""

    def lateness(rank: int) -> tuple[bool, bool, int]:
        return bool(_LOST_PEER.search(failures[rank])), failures[rank] == _SILENT, len(steps_in(rank_folder(job, rank)))

    earliest = min(map(lateness, failures))
    first = [rank for rank in failures if lateness(rank) == earliest]
    if len(first) > 1:
        return f"Ranks {listed(first)} of {job} did not finish recording. Of rank {first[0]}: {failures[first[0]]}"
    return f"Rank {first[0]} of {job} did not finish recording: {failures[first[0]]}"


def _read(folder: Path) -> RankEntry:
    try:
        return schema.parse(RankEntry, (folder / RANK).read_bytes(), RANK)
    except (Refused, OSError) as error:
        raise OnnxdiffError(f"Cannot read {folder}: {error}. Copy it again, or run the job again.") from None
