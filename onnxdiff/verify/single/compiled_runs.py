"""Run one layer on stored arguments: eagerly, eagerly with noise of the size of rounding, or compiled."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.converter import (
    Compiler,
    Converter,
    Model,
    Operation,
    Tensor,
    Traits,
)
from onnxdiff.core.draws import perturbed
from onnxdiff.core.nested import leaves, map_leaves, select
from onnxdiff.errors import NotEvaluable, short_reason
from onnxdiff.recording.rerun import BaseListener
from onnxdiff.recording.snapshot import RandomState, Snapshot
from onnxdiff.recording.store import TensorWriter
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.opaque import estimated_bound
from onnxdiff.verify.experiment import Failed, attempt

Outputs = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class LayerCall:
    """One call of one layer."""

    path: str
    layer: Model
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    """With `_Kept` for each tensor."""


@dataclass(frozen=True)
class Noise:
    seed: int
    sign: int


class _Kept:
    def __init__(self, array: np.ndarray, traits: Traits) -> None:
        self.array = array
        self.traits = traits


class LayerRuns:
    """Each run starts from the same state, leaves the model as it was, and raises `NotEvaluable` if it fails."""

    def __init__(self, converter: Converter, model: Model, args: Any, kwargs: Any, scratch: Path) -> None:
        self._converter = converter
        self._before = Snapshot(converter, model, TensorWriter(scratch / "weights"))
        self._paths = {id(layer): path for path, layer in reversed(list(converter.modules(model).items()))}
        self._mode: Callable[[], AbstractContextManager[None]] = nullcontext
        self.whole = LayerCall("", model, self._kept((args, kwargs)))
        # Compilers make other code for inference, so that is what a model in eval mode gets, if it can do without.
        if not getattr(model, "training", False):
            self._mode = converter.without_gradients
            if isinstance(attempt(self.eager, self.whole), Failed):
                self._mode = nullcontext

    def eager(self, visit: LayerCall, noise: Noise | None = None) -> Outputs:
        """Listening also makes a part that the user has compiled already run eagerly."""
        return self._listened(visit, _NoiseListener(self._converter, noise) if noise else BaseListener())

    def compiled(self, visit: LayerCall, compiler: Compiler) -> Outputs:
        return self._run(visit, lambda args, kwargs: compiler.run(visit.layer, args, kwargs))

    def draws(self, visit: LayerCall) -> bool:
        def run(args: Any, kwargs: Any) -> bool:
            before = RandomState.now(self._converter)
            with self._converter.listening(BaseListener()):
                visit.layer(*args, **kwargs)
            return RandomState.now(self._converter) != before

        return bool(self._run(visit, run)[""])

    def inner(self, visit: LayerCall) -> list[LayerCall]:
        """The calls that the layer itself makes of the model's other layers, with the arguments that they get."""
        visits: list[LayerCall] = []

        def meet(layer: Model, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
            if layer is visit.layer or id(layer) not in self._paths:
                return False
            visits.append(LayerCall(self._paths[id(layer)], layer, self._kept((args, kwargs))))
            return True

        self._listened(visit, _LayerListener(meet))
        return visits

    def _listened(self, visit: LayerCall, listener: "BaseListener") -> Outputs:
        def run(args: Any, kwargs: Any) -> Any:
            with self._converter.listening(listener):
                return visit.layer(*args, **kwargs)

        return self._run(visit, run)

    def _run(self, visit: LayerCall, run: Callable[[Any, Any], Any]) -> Outputs:
        converter = self._converter
        try:
            with self._mode():
                result = run(*map_leaves(visit.arguments, self._revived))
            return {
                path: np.array(converter.to_array(leaf) if converter.is_tensor(leaf) else leaf)
                for path, leaf in leaves(result)
                if converter.is_tensor(leaf) or isinstance(leaf, int | float | np.ndarray | np.number)
            }
        except Exception as error:  # The user's code or a compiler may raise anything.
            raise NotEvaluable(short_reason(error)) from error
        finally:
            self._before.restore()

    def _kept(self, arguments: Any) -> Any:
        def keep(leaf: Any) -> Any:
            if not self._converter.is_tensor(leaf):
                return _copied(leaf)
            return _Kept(np.array(self._converter.to_array(leaf)), self._converter.traits(leaf))

        # Attention asks whether its query is its key, so one tensor passed twice must stay one.
        return map_leaves(arguments, _once_each(keep))

    @property
    def _revived(self) -> Callable[[Any], Any]:
        def revive(leaf: Any) -> Any:
            if not isinstance(leaf, _Kept):
                return _copied(leaf)
            tensor = self._converter.to_tensor(leaf.array, leaf.traits.device, leaf.traits)
            # A layer may write to its argument, which autograd forbids for a leaf.
            return self._converter.copy(tensor) if leaf.traits.requires_grad else tensor

        return _once_each(revive)


def _once_each(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    done: dict[int, Any] = {}
    return lambda leaf: done[id(leaf)] if id(leaf) in done else done.setdefault(id(leaf), change(leaf))


def _copied(leaf: Any) -> Any:
    """A run may change an argument such as a key-value cache. What cannot be copied is shared."""
    try:
        return leaf if callable(leaf) else copy.deepcopy(leaf)
    except Exception:
        return leaf


class _LayerListener(BaseListener):
    """Tells `meet` of each layer, but not of those inside one that it has accepted."""

    def __init__(self, meet: Callable[[Model, Sequence[Any], Mapping[str, Any]], bool]) -> None:
        self._meet = meet

    def module(self, module: Model, args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Callable[[], Any]) -> Any:
        with self.paused():
            if self._meet(module, args, kwargs):
                return proceed()
        return proceed()


class _NoiseListener(BaseListener):
    """Stands for other honest kernels: moves each call's result by a share of its bound."""

    def __init__(self, converter: Converter, noise: Noise) -> None:
        self._converter = converter
        self._seeds = count(noise.seed << 32)
        self._scale = noise.sign / tolerances.RESPONSE

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        converter = self._converter
        with self.paused():
            result = proceed()
            viewed = {converter.traits(x).storage for at, x in enumerate(operands) if at not in operation.writes}
            for tensor in select(result, converter.is_tensor):
                traits = converter.traits(tensor)
                if is_float(traits.dtype) and traits.storage not in viewed:
                    inputs = [converter.to_array(operand) for operand in operands]
                    converter.assign(tensor, self._shaken(converter.to_array(tensor), inputs))
            return result

    def _shaken(self, result: np.ndarray, operands: Sequence[np.ndarray]) -> np.ndarray:
        with np.errstate(all="ignore"):
            value = result.astype(np.float64)
            moved = perturbed(result, self._scale * estimated_bound(result, operands), next(self._seeds))
            # A tensor of numbers like 1 or 0.5 is a mask or a count, which no kernel rounds.
            stays = formats.is_short(value, result.dtype.name).all() | (value == 0) | ~np.isfinite(moved)
            stays |= (moved <= 0) & (value >= 0).all()  # nor does rounding make a variance negative
        return np.where(stays, result, moved)
