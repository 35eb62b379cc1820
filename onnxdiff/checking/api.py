"""`onnxdiff.check`"""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from onnxdiff.api import _as_inputs, subject
from onnxdiff.sides.inputs import Inputs, plain
from onnxdiff.sides.opening import Subject, open_sides

if TYPE_CHECKING:
    from onnxdiff.report.model import Report
    from onnxdiff.sides.side import Side


def check(
    model: Any,
    inputs: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    device: str | None = None,
    allow: str | Iterable[str] = (),
    accept: str | os.PathLike[str] | None = None,
    verbose: bool = False,
) -> "Report":
    """Hold every call of one model against ONNX Runtime and float64, and say who is wrong where they differ.

    >>> report = onnxdiff.check(model, x, allow="exporter")
    >>> assert report.verdict == "match", report

    `model`, `inputs`, `kwargs` and `device` are as in `compare`. Findings whose cause is in `allow`, or that the TOML
    file `accept` lists, become notes.
    """
    from onnxdiff.acceptance.policy import read_policy

    policy = read_policy(allow, accept)
    given = _as_inputs(inputs, kwargs or {})
    return policy.apply(run_check(subject(model, device), given, step_printer(verbose), verbose=verbose))


def run_check(
    model: Subject,
    inputs: Inputs,
    progress: Callable[[str], None],
    *,
    timeout: float | None = None,
    verbose: bool = False,
) -> "Report":
    def work(side: "Side") -> "Report":
        from onnxdiff.checking.pipeline import check_side

        return check_side(side, model.name, progress)

    return run_alone(model, inputs, work, timeout=timeout, verbose=verbose)


def run_alone(
    model: Subject, inputs: Inputs, work: Callable[["Side"], "Report"], *, timeout: float | None, verbose: bool
) -> "Report":
    """Open one model as side a. `work` imports the engine, which then loads while the worker does."""
    with open_sides({"a": model}, plain(inputs), timeout=timeout, verbose=verbose) as (side,):
        return work(side)


def step_printer(verbose: bool) -> Callable[[str], None]:
    return lambda step: print(step, file=sys.stderr) if verbose else None
