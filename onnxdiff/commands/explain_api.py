"""`onnxdiff.explain`"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxdiff.commands.api import _as_array, _as_inputs
from onnxdiff.commands.check_api import step_printer
from onnxdiff.core.inputs import Inputs, plain
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.subject import Subject, subject
from onnxdiff.storage.logs import flattened, read_recorded

if TYPE_CHECKING:
    from onnxdiff.core.report import Report


def explain(
    model: Any,
    inputs: Any,
    observed: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    allow: str | Iterable[str] = (),
    accept: str | os.PathLike[str] | None = None,
    verbose: bool = False,
) -> "Report":
    """Find which layers' reduced precision reproduces an output that was recorded anywhere.

    >>> report = onnxdiff.explain(model, x, np.load("output_on_a100.npy"))
    >>> [finding.a.module for finding in report.findings]
    ['conv2', 'linear1']

    `observed` is an array or a tensor, several of them nested as the model returns them, or the name of an .npy, .npz,
    .safetensors or reprod_log file. The other arguments are those of `check`.
    """
    from onnxdiff.commands.acceptance.policy import read_policy

    policy = read_policy(allow, accept)
    if isinstance(observed, str | os.PathLike):
        arrays = read_recorded(Path(observed))
    else:
        arrays = flattened(Inputs((observed,)).map(_as_array).args[0])
    given = _as_inputs(inputs, kwargs or {})
    return policy.apply(run_explain(subject(model, None), given, arrays, step_printer(verbose), verbose=verbose))


def run_explain(
    model: Subject,
    inputs: Inputs,
    observed: Mapping[str, np.ndarray],
    progress: Callable[[str], None],
    *,
    timeout: float | None = None,
    verbose: bool = False,
) -> "Report":
    with open_sides({"a": model}, plain(inputs), timeout=timeout, verbose=verbose) as (side,):
        # The engine is imported only now, while the worker imports its framework.
        from onnxdiff.commands.explain import explain_side
        from onnxdiff.judge.details import source_details

        report = explain_side(side, observed, model.name, progress)
    return replace(report, details=source_details([*report.findings, *report.notes]))
