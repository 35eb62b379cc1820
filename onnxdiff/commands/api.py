"""`onnxdiff.compare`"""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxdiff.commands.plan import Comparison, Options
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import LABEL, Mode, Recipe
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.subject import subject

if TYPE_CHECKING:
    from onnxdiff.core.report import Report

Name = str | os.PathLike[str]


def compare(
    a: Any,
    b: Any,
    inputs: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    sync_weights: bool = False,
    train: bool = False,
    backward: bool = False,
    steps: int = 0,
    label: Any = None,
    loss: Sequence[Callable[[Any, Any], Any] | None] = (None, None),
    optimizer: Sequence[Callable[[Any], Any] | None] = (None, None),
    pairs: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    ignore: str | Iterable[str] = (),
    only: str | Iterable[str] = (),
    allow: str | Iterable[str] = (),
    accept: Name | None = None,
    repeat: int = 0,
    device: str | None = None,
    device_a: str | None = None,
    device_b: str | None = None,
    python_a: Name | None = None,
    python_b: Name | None = None,
    save_onnx: Name | None = None,
    save_weights: Name | None = None,
    reproducers: Name | None = None,
    timeout: float | None = None,
    verbose: bool = False,
) -> "Report":
    """Run two models on the same inputs, and name the cause of each difference.

    >>> report = onnxdiff.compare(paddle_model, torch_model, x, sync_weights=True)
    >>> assert report.verdict == "match", report

    `a` and `b` are live models, or names as the command takes them. `inputs` is a tensor of either framework or an
    array, a tuple or list of positional arguments, or a dict of keyword arguments; `kwargs` adds keyword arguments to
    positional ones. Arguments may be nested, and what is no tensor is passed on as it is.

    `sync_weights` copies B's weights into A, for good, and `save_weights` then writes A's checkpoint. Otherwise the
    models, the random generators and the frameworks are left as they were found. `pairs` ties modules of A to modules
    of B, `ignore` leaves out the modules that match its patterns, and `save_onnx` is a folder for both ONNX graphs.

    The models run in eval mode unless `train`. `backward` also compares their gradients, and `steps` that many
    optimizer steps too. For live models, `loss` is a pair of functions `loss(output, label)`, one for each side, and
    `optimizer` a pair of functions `optimizer(model)`. A model file has its own.

    The other arguments are the command's options of the same names. `python_a`, `python_b` and `timeout` apply to
    models that are given by name, since only those run in a process of their own.

    Raises `OnnxdiffError` where the models cannot be run.
    """
    from onnxdiff.commands.acceptance.policy import read_policy

    recipe_a, recipe_b = map(Recipe, _one_each("loss", loss), _one_each("optimizer", optimizer))
    comparison = Comparison(
        subject(a, device_a or device, recipe_a, python_a),
        subject(b, device_b or device, recipe_b, python_b),
        _as_inputs(inputs, {**(kwargs or {}), **({} if label is None else {LABEL: label})}),
        Options(
            sync_weights=sync_weights,
            pairs=tuple(pairs.items() if isinstance(pairs, Mapping) else pairs),
            ignore=_patterns(ignore),
            only=_patterns(only),
            mode=Mode(train, backward, steps),
            repeat=repeat,
            save_onnx=_path(save_onnx),
            save_weights=_path(save_weights),
            reproducers=_path(reproducers),
            details=True,
            policy=read_policy(allow, accept),
        ),
        timeout=timeout,
        verbose=verbose,
    )
    comparison.check()
    return comparison.run(lambda step: print(step, file=sys.stderr) if verbose else None)


def _patterns(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _path(given: Name | None) -> Path | None:
    return None if given is None else Path(given)


def _one_each(name: str, pair: Any) -> Sequence[Any]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(f is None or callable(f) for f in pair)):
        raise OnnxdiffError(f"{name}= takes one function for each side. Write {name}=(for_a, for_b).")
    return pair


def _as_inputs(inputs: Any, kwargs: Mapping[str, Any]) -> Inputs:
    if isinstance(inputs, Mapping):
        if twice := sorted(inputs.keys() & kwargs.keys()):
            raise OnnxdiffError(f"The input {twice[0]} is given twice. Leave one of them out.")
        given = Inputs((), {**inputs, **kwargs})
    else:
        given = Inputs(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), kwargs)
    return given.map(_as_array)


def _as_array(argument: Any) -> Any:
    """A tensor of any framework as an array, and anything else as it is."""
    from onnxdiff.core.registry import converter_names, load_converter

    if isinstance(argument, np.floating):
        return np.asarray(argument)
    packages = {kind.__module__.partition(".")[0] for kind in type(argument).__mro__}
    for converter in map(load_converter, packages.intersection(converter_names())):
        if converter.is_tensor(argument):
            return converter.to_array(argument)
    return argument
