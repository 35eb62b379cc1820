"""The functions of the same name in the other framework, NumPy and SciPy. One counts if it agrees on the seed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
import scipy.special

from onnxdiff.core.capture import Arguments
from onnxdiff.core.converter import Converter
from onnxdiff.core.nested import select
from onnxdiff.errors import NotEvaluable, short_reason
from onnxdiff.recording.autograd import backward
from onnxdiff.searching.cases import Case, Operand
from onnxdiff.searching.seeds import other_converters
from onnxdiff.verify.experiment import attempt
from onnxdiff.verify.single.opinions import visibly_apart

_NUMPY = (np, np.linalg, np.fft, scipy.special, scipy.linalg)
_IN_NUMPY = {"dim": "axis", "keepdim": "keepdims"}
_BY_POSITION = (0, 1, 2, 9)
"""How many keywords to pass by position instead, since the libraries name their first parameters differently."""


class Refused(NotEvaluable):
    """A framework that checks its inputs takes these as invalid."""


@dataclass(frozen=True)
class Other:
    name: str
    function: Callable[..., Any]
    converter: Converter | None
    """None for NumPy and SciPy."""
    by_position: Sequence[str] = ()
    spelt_out: Arguments = field(default_factory=dict)
    """Arguments that the seed leaves to their defaults, which may be others here."""

    @property
    def is_strict(self) -> bool:
        return bool(self.converter and (catalogue := self.converter.catalogue()) and catalogue.checks_inputs)

    def results(self, case: Case) -> list[np.ndarray]:
        with self._judging():
            if converter := self.converter:
                given = self._called(case, [converter.to_tensor(x, "cpu") for x in case.arrays])
                return [*map(converter.to_array, select(given, converter.is_tensor))]
            given = self._called(case, [x.copy() for x in case.arrays])
            return [*map(np.asarray, select(given, lambda leaf: isinstance(leaf, np.ndarray | np.generic)))]

    def gradient(self, case: Case, operand: int, result: int, upstream: np.ndarray) -> np.ndarray:
        if (converter := self.converter) is None:
            raise NotEvaluable("NumPy takes no gradients")
        with self._judging():
            operands, array = [converter.to_tensor(x, "cpu") for x in case.arrays], case.arrays[operand]
            leaf = converter.to_tensor(array, "cpu", replace(Operand(array).traits("cpu"), requires_grad=True))
            operands[operand] = converter.copy(leaf)
            end = select(self._called(case, operands), converter.is_tensor)[result]
            [found] = backward(converter, [(end, upstream)], [leaf])
        return np.zeros_like(array) if found is None else found

    def _called(self, case: Case, operands: Sequence[Any]) -> Any:
        args, kwargs = _as_written(case, operands)
        kwargs = {**self.spelt_out, **kwargs}
        args += [kwargs.pop(name) for name in self.by_position]
        renamed = {} if self.converter else _IN_NUMPY
        return self.function(*args, **{renamed.get(key, key): value for key, value in kwargs.items()})

    @contextmanager
    def _judging(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # These two say that it lacks an argument or a kernel, and nothing about the input.
            refuses = self.is_strict and not isinstance(error, TypeError | NotImplementedError)
            raise (Refused if refuses else NotEvaluable)(short_reason(error)) from error


def others_for(converter: Converter, case: Case, results: Sequence[np.ndarray]) -> list[Other]:
    """At most one of each library, for a case with no mutations."""
    if case.seed.operation.spell is None:
        return []
    name, keywords = case.seed.place.op.rpartition(".")[2], list(_as_written(case, case.arrays)[1])

    def agrees(other: Other) -> bool:
        theirs = attempt(other.results, case)
        return bool(theirs) and agree(results, theirs or [])

    def spellings(functions: Mapping[str, Any], owner: Converter | None) -> Iterator[Other]:
        for count in sorted({min(each, len(keywords)) for each in _BY_POSITION}):
            yield from (Other(op, function, owner, keywords[:count]) for op, function in functions.items())
        if axis := {key: value for key, value in case.seed.operation.arguments.items() if key in ("axis", "dim")}:
            yield from (Other(op, function, owner, spelt_out=axis) for op, function in functions.items())

    libraries = [partial(spellings, c.functions(name), x) for x in other_converters(converter) if (c := x.catalogue())]
    in_numpy = {
        f"{module.__name__}.{name}": vars(module)[name] for module in _NUMPY if callable(vars(module).get(name))
    }
    libraries.append(partial(spellings, in_numpy, None))
    return [found for each in libraries if (found := next(filter(agrees, each()), None))]


def agree(own: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> bool:
    """One library may return more, as the indices beside a maximum."""
    return all(a.shape == b.shape and not visibly_apart(a, b).any() for a, b in zip(own, theirs, strict=False))


def _as_written(case: Case, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    assert case.seed.operation.spell is not None
    args, kwargs = case.seed.operation.spell(operands, case.overrides)
    return list(args), {key: value for key, value in kwargs.items() if key != "name" and value is not None}
