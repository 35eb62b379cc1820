"""`onnxdiff.check`"""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from onnxdiff.commands.api import Name, _as_inputs, _path, _patterns
from onnxdiff.commands.check_plan import Check
from onnxdiff.core.mode import LABEL, Mode, Recipe
from onnxdiff.sides.subject import subject

if TYPE_CHECKING:
    from onnxdiff.core.report import Report


def check(
    model: Any,
    inputs: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    train: bool = False,
    backward: bool = False,
    label: Any = None,
    loss: Callable[[Any, Any], Any] | None = None,
    reference: Name | None = None,
    update_reference: bool = False,
    compiled: bool = False,
    backend: str | None = None,
    repeat: int = 0,
    only: str | Iterable[str] = (),
    allow: str | Iterable[str] = (),
    accept: Name | None = None,
    device: str | None = None,
    python: Name | None = None,
    reproducers: Name | None = None,
    timeout: float | None = None,
    verbose: bool = False,
) -> "Report":
    """Hold every call of one model against ONNX Runtime and float64, and say who is wrong where they differ.

    >>> report = onnxdiff.check(model, x, backward=True, reference="golden")
    >>> assert report.verdict == "match", report

    `backward` also holds each call's gradient against the derivative of its result. `reference` is a capture or an
    `.onnx` file to compare with, and `update_reference` writes it instead. `compiled` also holds the compiled model
    against the eager one, under torch's `backend`. Findings whose cause is in `allow`, or that the TOML file `accept`
    lists, become notes. The other arguments are as in `compare`, with one `loss`.

    Raises `OnnxdiffError` where the model cannot be run, or the reference not read or written.
    """
    from onnxdiff.commands.acceptance.policy import read_policy

    plan = Check(
        subject(model, device, Recipe(loss), python),
        _as_inputs(inputs, {**(kwargs or {}), **({} if label is None else {LABEL: label})}),
        read_policy(allow, accept),
        mode=Mode(train, backward),
        reference=_path(reference),
        update_reference=update_reference,
        compiled=compiled,
        backend=backend,
        repeat=repeat,
        only=_patterns(only),
        reproducers=_path(reproducers),
        timeout=timeout,
        verbose=verbose,
    )
    plan.refuse_mistakes()
    return plan.run(step_printer(verbose))


def step_printer(verbose: bool) -> Callable[[str], None]:
    return lambda step: print(step, file=sys.stderr) if verbose else None
