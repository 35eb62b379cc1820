"""The options of all commands. A new one is a field here, a row in `cli/flags.py` and a keyword in `api.py`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_origin

import numpy as np

from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import EVAL_ONLY, NO_RECIPE, Mode, Recipe
from onnxdiff.core.registry import converter_names
from onnxdiff.core.report import SideName
from onnxdiff.core.result import Result
from onnxdiff.sides.names import ModelSource, StoredSource
from onnxdiff.sides.side import Side
from onnxdiff.sides.subject import Subject, subject

if TYPE_CHECKING:
    from onnxdiff.sides.keeping import Keeper
    from onnxdiff.verify.settled import Settled


@dataclass(frozen=True)
class Options:
    train: bool = False
    backward: bool = False
    steps: int = 0
    repeat: int = 0
    exact: bool = False
    trials: bool = True
    where: str | None = None
    sync_weights: bool = False
    init: bool = False
    random_weights: bool = False
    weight_map: Path | None = None
    weights_a: Path | None = None
    weights_b: Path | None = None
    checkpoint_key: str | None = None
    pairs: tuple[tuple[str, str], ...] = ()
    ignore: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    accept: Path | None = None
    reference: Path | None = None
    update_reference: bool = False
    compiled: bool = False
    backend: str | None = None
    device: str | None = None
    device_a: str | None = None
    device_b: str | None = None
    python: str | PathLike[str] | None = None
    """As it was written: a `Path` would turn `./python` into a command to look up."""
    python_a: str | PathLike[str] | None = None
    python_b: str | PathLike[str] | None = None
    minutes: float | None = None
    rounds: int | None = None
    seed: int = 0
    output: Path | None = None
    save_onnx: Path | None = None
    save_weights: Path | None = None
    save_map: Path | None = None
    reproducers: Path | None = None
    patch: Path | None = None
    timeout: float | None = None
    max_memory: float | None = None
    one_at_a_time: bool = False
    verbose: bool = False
    details: bool = True
    """Gather what only the HTML page shows."""

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        """Those of a front end's arguments that are options. A lone pattern stands for a list, and text for a path."""

        def converted(kind: object, value: Any) -> Any:
            if kind == Path | None:
                return Path(value)
            if get_origin(kind) is tuple:
                return (
                    (value,)
                    if isinstance(value, str)
                    else tuple(value.items() if isinstance(value, Mapping) else value)
                )
            return value

        given = {**given, "trials": False} if given.get("no_trials") else given
        given = {**given, "sync_weights": any(map(given.get, ("sync_weights", "init", "random_weights", "weight_map")))}
        return Options(
            **{x.name: converted(x.type, given[x.name]) for x in fields(Options) if given.get(x.name) is not None}
        )

    @property
    def mode(self) -> Mode:
        return Mode(self.train, self.backward, self.steps)

    def subject(self, side: SideName, model: Any, recipe: Recipe = NO_RECIPE) -> Subject:
        device, python = (getattr(self, f"{name}_{side}") or getattr(self, name) for name in ("device", "python"))
        return subject(model, device, recipe, python)

    def searched(self, target: Any) -> Subject:
        """A framework's name means the framework, even beside a folder of that name."""
        is_framework = isinstance(target, str) and target in converter_names()
        return self.subject("a", ModelSource(target, None, target, None) if is_framework else target)


@dataclass(frozen=True)
class Request:
    """One run of a command, as the function or the command line asked for it."""

    command: Literal["compare", "check", "capture", "explain", "search"]
    subjects: Mapping[SideName, Subject]
    options: Options
    inputs: Inputs = field(default_factory=Inputs)
    samples: Mapping[str, Inputs] = field(default_factory=dict)
    """For `--each-input`: whole sets of arguments, by the name of their file."""
    observed: Mapping[str, np.ndarray] = field(default_factory=dict)
    reports: Sequence[Path] = ()
    """The files that the front end will write."""
    read: Sequence[Path] = ()
    """The files that it has read."""
    mode: Mode = EVAL_ONLY
    """How the models run: the options' mode, with what a capture adds to it."""
    progress: Callable[[str], None] = lambda step: None
    look_at: Callable[[Mapping[SideName, Side]], None] = lambda sides: None
    """Called once the pipeline has run, while the sides are still open."""
    keeper: "Keeper | None" = None
    """This and `settled` are what `--watch` keeps of the earlier runs."""
    settled: "Settled | None" = None

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.subjects.values()]

    @property
    def searches_framework(self) -> bool:
        return self.command == "search" and self.names[0] in converter_names()

    @property
    def golden(self) -> Subject | None:
        if (path := self.options.reference) is None:
            return None
        return Subject(StoredSource(str(path), path, "onnx" if path.suffix.lower() == ".onnx" else "capture"))


@dataclass(frozen=True)
class Finished:
    """What a command's pipeline gives for one input."""

    result: Result
    with_reproducers: Callable[[Result, Path], Result] = lambda result, folder: result
    """Called last, since reproducers are numbered by the findings that `--allow` and `--accept` leave."""
    with_saved_weights: Callable[[Result], Result] = lambda result: result
    """Called after even that, once for all inputs, since it runs the models again."""
