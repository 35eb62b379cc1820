"""A series is a folder of captures named `step-000000`, `step-000001` and so on.

A distributed job's folder holds a series for each rank, as `rank-00000` and so on.
"""

import re
from pathlib import Path

from onnxdiff.core.files import check_outputs
from onnxdiff.errors import OnnxdiffError

RANK = "rank.json"


def step_folder(series: Path, step: int) -> Path:
    return series / f"step-{step:06}"


def steps_in(series: Path) -> list[int]:
    """In order. Empty for a folder that is no series."""
    return sorted(int(path.name[5:]) for path in series.glob("step-*") if re.fullmatch(r"step-[0-9]{6,}", path.name))


def rank_folder(job: Path, rank: int) -> Path:
    return job / f"rank-{rank:05}"


def ranks_in(job: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in job.glob("rank-*") if re.fullmatch(r"rank-[0-9]{5,}", path.name))


def check_series_destination(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OnnxdiffError(f"Cannot write a series to {folder}: it is in use. Remove it, or name a new folder.")
    check_outputs([], [folder.resolve().parent])
