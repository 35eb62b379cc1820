"""The Python functions `compare`, `check`, `capture`, `explain` and `search`."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.commands.options import Options, Request
from onnxdiff.commands.skeleton import execute, report_of
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import LABEL, Recipe
from onnxdiff.core.registry import converter_names, load_converter
from onnxdiff.core.report import SIDES
from onnxdiff.core.result import Result
from onnxdiff.errors import OnnxdiffError
from onnxdiff.report.model import Report
from onnxdiff.storage.logs import flattened, read_recorded

Name = str | os.PathLike[str]


def compare(
    a: Any,
    b: Any,
    inputs: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    sync_weights: bool = False,
    init: bool = False,
    random_weights: bool = False,
    weight_map: Name | None = None,
    weights_a: Name | None = None,
    weights_b: Name | None = None,
    checkpoint_key: str | None = None,
    call_model: Sequence[Callable[..., Any] | None] = (None, None),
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
    exact: bool = False,
    trials: bool = True,
    where: str | None = None,
    device: str | None = None,
    device_a: str | None = None,
    device_b: str | None = None,
    python_a: Name | None = None,
    python_b: Name | None = None,
    save_onnx: Name | None = None,
    save_weights: Name | None = None,
    save_map: Name | None = None,
    patch: Name | None = None,
    reproducers: Name | None = None,
    timeout: float | None = None,
    max_memory: float | None = None,
    one_at_a_time: bool = False,
    verbose: bool = False,
) -> Report:
    """Run two models on the same inputs, and name the cause of each difference.

    >>> report = onnxdiff.compare(paddle_model, torch_model, x, sync_weights=True)
    >>> assert report.verdict == "match", report

    `a` and `b` are live models, or names as the command takes them. `inputs` is a tensor of either framework or an
    array, a tuple or list of positional arguments, or a dict of keyword arguments; `kwargs` adds keyword arguments to
    positional ones. Arguments may be nested, and what is no tensor is passed on as it is.

    `sync_weights` copies B's weights into A, for good, and `save_weights` then writes A's checkpoint. Otherwise the
    models, the random generators and the frameworks are left as they were found. `pairs` ties modules of A to modules
    of B, `ignore` leaves out the modules that match its patterns, and `save_onnx` is a folder for both ONNX graphs.

    `save_map` writes the pairing for `onnxdiff convert`. `weight_map` syncs by such a file's rules first, as `--map`
    does. `init` compares the initialisers, and then syncs.
    `random_weights`, `weights_a` and `weights_b` change the models' weights for good too, and `checkpoint_key` chooses
    among a file's sets of weights. For live models, `call_model` is a pair of functions
    `call_model(model, *args, **kwargs)`, which are run and recorded in place of the models.

    The models run in eval mode unless `train`. `backward` also compares their gradients, and `steps` that many
    optimizer steps too. For live models, `loss` is a pair of functions `loss(output, label)`, one for each side, and
    `optimizer` a pair of functions `optimizer(model)`. A model file has its own.

    `patch` is a file for the fixes, as a unified diff of A's source, and `report.patch` says what they achieve. It
    takes models by name, since A is built again for each edit.

    The other arguments are the command's options of the same names. `python_a`, `python_b`, `timeout`,
    `max_memory` and `one_at_a_time` apply to models that are given by name, since only those run in a process of their
    own.

    Raises `OnnxdiffError` where the models cannot be run.
    """
    options = Options.of(locals())
    recipes = map(
        Recipe, _one_each("loss", loss), _one_each("optimizer", optimizer), _one_each("call_model", call_model)
    )
    subjects = dict(zip(SIDES, map(options.subject, SIDES, (a, b), recipes), strict=True))
    return report_of(_execute(Request("compare", subjects, options, _as_inputs(inputs, kwargs, label))))


def check(
    model: Any,
    inputs: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    train: bool = False,
    backward: bool = False,
    label: Any = None,
    loss: Callable[[Any, Any], Any] | None = None,
    call_model: Callable[..., Any] | None = None,
    reference: Name | None = None,
    update_reference: bool = False,
    compiled: bool = False,
    backend: str | None = None,
    repeat: int = 0,
    ignore: str | Iterable[str] = (),
    only: str | Iterable[str] = (),
    allow: str | Iterable[str] = (),
    accept: Name | None = None,
    device: str | None = None,
    python: Name | None = None,
    reproducers: Name | None = None,
    timeout: float | None = None,
    max_memory: float | None = None,
    verbose: bool = False,
    trials: bool = True,
) -> Report:
    """Hold every call of one model against ONNX Runtime and float64, and say who is wrong where they differ.

    >>> report = onnxdiff.check(model, x, backward=True, reference="golden")
    >>> assert report.verdict == "match", report

    `backward` also holds each call's gradient against the derivative of its result. `reference` is a capture or an
    `.onnx` file to compare with, and `update_reference` writes it instead. `compiled` also holds the compiled model
    against the eager one, under torch's `backend`. Findings whose cause is in `allow`, or that the TOML file `accept`
    lists, become notes. The other arguments are as in `compare`, with one `loss`.

    Raises `OnnxdiffError` where the model cannot be run, or the reference not read or written.
    """
    options = Options.of(locals())
    subjects = {SIDES[0]: options.subject("a", model, Recipe(loss, None, call_model))}
    return report_of(_execute(Request("check", subjects, options, _as_inputs(inputs, kwargs, label))))


def capture(
    model: Any,
    inputs: Any,
    output: Name,
    *,
    kwargs: Mapping[str, Any] | None = None,
    train: bool = False,
    backward: bool = False,
    steps: int = 0,
    label: Any = None,
    loss: Callable[[Any, Any], Any] | None = None,
    optimizer: Callable[[Any], Any] | None = None,
    call_model: Callable[..., Any] | None = None,
    device: str | None = None,
    python: Name | None = None,
    timeout: float | None = None,
    max_memory: float | None = None,
    verbose: bool = False,
    trials: bool = True,
) -> Path:
    """Run a model, audit it, and store both in the folder `output`, which can then stand for the model.

    >>> onnxdiff.capture(torch_model, x, "golden")
    >>> report = onnxdiff.compare(paddle_model, "golden")

    The arguments are as in `compare`, with one `loss` and `optimizer` for a live model. An earlier capture in `output`
    is replaced, and any other folder with files in it is refused. `steps` makes it a series, as `record` writes one.

    Raises `OnnxdiffError` where the model cannot be run or the folder not written.
    """
    options = Options.of(locals())
    subjects = {SIDES[0]: options.subject("a", model, Recipe(loss, optimizer, call_model))}
    _execute(Request("capture", subjects, options, _as_inputs(inputs, kwargs, label)))
    return Path(output)


def explain(
    model: Any,
    inputs: Any,
    observed: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    allow: str | Iterable[str] = (),
    accept: Name | None = None,
    verbose: bool = False,
) -> Report:
    """Find which layers' reduced precision reproduces an output that was recorded anywhere.

    >>> report = onnxdiff.explain(model, x, np.load("output_on_a100.npy"))
    >>> [finding.a.module for finding in report.findings]
    ['conv2', 'linear1']

    `observed` is an array or a tensor, several of them nested as the model returns them, or the name of an .npy, .npz,
    .safetensors or reprod_log file. The other arguments are those of `check`.
    """
    options = Options.of(locals())
    if isinstance(observed, str | os.PathLike):
        arrays = read_recorded(Path(observed))
    else:
        arrays = flattened(Inputs((observed,)).map(_as_array).args[0])
    subjects = {SIDES[0]: options.subject("a", model)}
    return report_of(_execute(Request("explain", subjects, options, _as_inputs(inputs, kwargs), observed=arrays)))


def search(
    target: Name,
    inputs: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    train: bool = False,
    minutes: float | None = None,
    rounds: int | None = None,
    seed: int = 0,
    only: str | Iterable[str] = (),
    allow: str | Iterable[str] = (),
    accept: Name | None = None,
    device: str | None = None,
    python: Name | None = None,
    reproducers: Name | None = None,
    timeout: float | None = None,
    max_memory: float | None = None,
    verbose: bool = False,
) -> Report:
    """Search a framework for its own defects, from its examples or from the calls of a model.

    >>> report = onnxdiff.search("paddle", only="*norm*", rounds=1)
    >>> [finding.a.op for finding in report.findings]

    `target` is `"paddle"`, `"torch"`, or the name of a model's file, which then needs `inputs`. The search ends after
    `minutes`, by default 10, or once each function has had `rounds` turns. One `seed` always gives the same cases.
    After Ctrl-C it returns what it has found. `timeout` is the CPU time for one case. The rest is as in `check`.
    """
    options = Options.of(locals())
    return report_of(_execute(Request("search", {"a": options.searched(target)}, options, _as_inputs(inputs, kwargs))))


def _execute(request: Request) -> Result:
    return execute(replace(request, progress=partial(print, file=sys.stderr)) if request.options.verbose else request)


def _one_each(name: str, pair: Any) -> Sequence[Any]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(f is None or callable(f) for f in pair)):
        raise OnnxdiffError(f"{name}= takes one function for each side. Write {name}=(for_a, for_b).")
    return pair


def _as_inputs(inputs: Any, kwargs: Mapping[str, Any] | None, label: Any = None) -> Inputs:
    kwargs = {**(kwargs or {}), **({} if label is None else {LABEL: label})}
    if isinstance(inputs, Mapping):
        if twice := sorted(inputs.keys() & kwargs.keys()):
            raise OnnxdiffError(f"The input {twice[0]} is given twice. Leave one of them out.")
        given = Inputs((), {**inputs, **kwargs})
    else:
        given = Inputs(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), kwargs)
    return given.map(_as_array)


def _as_array(argument: Any) -> Any:
    """A tensor of any framework as an array, and anything else as it is."""
    if isinstance(argument, np.floating):
        return np.asarray(argument)
    packages = {kind.__module__.partition(".")[0] for kind in type(argument).__mro__}
    for converter in map(load_converter, packages.intersection(converter_names())):
        if converter.is_tensor(argument):
            return converter.to_array(argument)
    return argument
