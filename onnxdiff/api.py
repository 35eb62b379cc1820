"""The Python interface. The command goes through it too."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxdiff.errors import OnnxdiffError
from onnxdiff.files import check_outputs
from onnxdiff.sides.inputs import Inputs, plain
from onnxdiff.sides.mode import EVAL_ONLY, LABEL, NO_RECIPE, Mode, Recipe
from onnxdiff.sides.names import ModelSource, find_model
from onnxdiff.sides.opening import Subject, open_sides

if TYPE_CHECKING:
    from onnxdiff.report.model import Report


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
    device: str | None = None,
    device_a: str | None = None,
    device_b: str | None = None,
    save_onnx: str | os.PathLike[str] | None = None,
    save_weights: str | os.PathLike[str] | None = None,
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

    Raises `OnnxdiffError` where the models cannot be run.
    """
    recipe_a, recipe_b = map(Recipe, _one_each("loss", loss), _one_each("optimizer", optimizer))
    comparison = Comparison(
        subject(a, device_a or device, recipe_a),
        subject(b, device_b or device, recipe_b),
        _as_inputs(inputs, {**(kwargs or {}), **({} if label is None else {LABEL: label})}),
        mode=Mode(train, backward, steps),
        sync_weights=sync_weights,
        pairs=tuple(pairs.items() if isinstance(pairs, Mapping) else pairs),
        ignore=(ignore,) if isinstance(ignore, str) else tuple(ignore),
        save_onnx=None if save_onnx is None else Path(save_onnx),
        save_weights=None if save_weights is None else Path(save_weights),
        verbose=verbose,
    )
    comparison.check()
    return comparison.run(lambda step: print(step, file=sys.stderr) if verbose else None)


@dataclass(frozen=True)
class Comparison:
    """One run of `compare`, as the function or the command asked for it."""

    a: Subject
    b: Subject
    inputs: Inputs
    sync_weights: bool = False
    pairs: tuple[tuple[str, str], ...] = ()
    ignore: tuple[str, ...] = ()
    save_onnx: Path | None = None
    save_weights: Path | None = None
    timeout: float | None = None
    verbose: bool = False
    mode: Mode = EVAL_ONLY

    def check(self, *, reports: Sequence[Path] = (), input_files: Sequence[Path] = ()) -> None:
        """Refuse now what would otherwise fail after the long work."""
        if self.save_weights and not self.sync_weights:
            raise OnnxdiffError("Saving weights writes A's checkpoint after the sync. Add --sync-weights.")
        sources = [side.model for side in (self.a, self.b) if isinstance(side.model, ModelSource)]
        check_outputs(
            [*reports, *filter(None, [self.save_weights])],
            [self.save_onnx] if self.save_onnx else [],
            read=[*input_files, *(source.file for source in sources if source.file)],
        )

    def run(self, progress: Callable[[str], None]) -> "Report":
        subjects = {"a": self.a, "b": self.b}
        with open_sides(subjects, plain(self.inputs), timeout=self.timeout, verbose=self.verbose, mode=self.mode) as (
            a,
            b,
        ):
            progress("Loading the models")
            # The engine is imported only now, while the workers import their frameworks.
            from onnxdiff.comparison import Options, compare_sides

            options = Options(
                sync_weights=self.sync_weights,
                pairs=self.pairs,
                ignore=self.ignore,
                save_onnx=self.save_onnx,
                save_weights=self.save_weights,
                mode=self.mode,
            )
            from onnxdiff.training.modes import handed_over_notes

            report = compare_sides(a, b, names=(self.a.name, self.b.name), options=options, progress=progress)
        return replace(report, notes=(*report.notes, *handed_over_notes(self.a.model, self.b.model, self.mode)))


def subject(model: Any, device: object, recipe: Recipe = NO_RECIPE) -> Subject:
    """A live model or a model's name, with the device that it is to run on."""
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise OnnxdiffError(f"Unknown device {device}. Choose cpu, cuda or cuda:N, for either framework.")
    found = find_model(os.fspath(model)) if isinstance(model, str | os.PathLike) else model
    if isinstance(found, ModelSource) and recipe != NO_RECIPE:
        raise OnnxdiffError(f"{found.name} runs in a process of its own. Put its loss and optimizer in its file.")
    return Subject(found, None if device is None else str(device), recipe)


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
    from onnxdiff.capture.registry import converter_names, load_converter

    packages = {kind.__module__.partition(".")[0] for kind in type(argument).__mro__}
    for converter in map(load_converter, packages.intersection(converter_names())):
        if converter.is_tensor(argument):
            return converter.to_array(argument)
    return argument
