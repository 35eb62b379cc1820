"""Where the seeds come from: a framework's own examples, or the other framework's samples."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from operator import getitem, setitem
from typing import Any

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.converter import Converter, Operation, Tensor
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.nested import map_leaves
from onnxdiff.core.place import Place
from onnxdiff.core.registry import converter_names, frameworks, load_converter
from onnxdiff.errors import OnnxdiffError
from onnxdiff.evaluation.gradient_audit import is_given
from onnxdiff.recording.rerun import BaseListener
from onnxdiff.searching.cases import Operand, Seed, function_of
from onnxdiff.searching.guard import confined

_MOST_SEEDS = 10
_MOST_ELEMENTS = 500_000
_TARGET = re.compile(r"out(put)?\b")
"""The role of a tensor that only takes the result."""
_SUBSCRIPTS = (1, slice(None), slice(1, None), slice(None, None, 2), slice(None, None, -1), [1, 0], None, ...)


@dataclass(frozen=True)
class Source:
    place: Place
    """Of the function that it is about."""
    origin: str
    """Completes "The seed is ..."."""
    seeds: Callable[[random.Random], list[Seed]]


class _Taken(Exception):
    """Ends a sample before its call is made, since that may crash."""


class _Collector(BaseListener):
    def __init__(self, converter: Converter, *, first_only: bool = False) -> None:
        self.seeds: dict[object, Seed] = {}
        self._converter, self._first_only = converter, first_only

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        with self.paused():
            traits = [self._converter.traits(each) for each in operands]
            key = (operation.key, *((each.shape, each.dtype) for each in traits))
            if not left_out(operation) and key not in self.seeds:
                self.seeds[key] = seed_of(self._converter, operation, operands, Place("", operation.name, None, None))
            if self._first_only:
                raise _Taken
            return proceed()


def left_out(operation: Operation) -> str | None:
    """Why a call is no seed."""
    if not operation.roles:
        return "it has no tensor operand"
    if not operation.key:
        return "it is the user's own code, or takes a gradient"
    if operation.random:
        return "it draws random numbers"
    return "it writes to a given output" if any(map(_TARGET.match, operation.roles)) else None


def seed_of(converter: Converter, operation: Operation, operands: Sequence[Tensor], place: Place) -> Seed:
    arrays = [np.array(converter.to_array(each), order="C") for each in operands]
    flags = [converter.traits(each).requires_grad for each in operands]
    if not any(flags):
        flags = [is_float(x.dtype) and not is_given(role) for x, role in zip(arrays, operation.roles, strict=True)]
    return Seed(operation, tuple(map(Operand, arrays, flags)), place)


@cache
def other_converters(converter: Converter) -> list[Converter]:
    """Those whose frameworks are installed here."""
    found = []
    for name in converter_names():
        with suppress(OnnxdiffError):
            if name != converter.name and (other := load_converter(name)).catalogue():
                found.append(other)
    return found


@cache
def framework_sources(converter: Converter) -> list[Source]:
    if (catalogue := converter.catalogue()) is None:
        raise OnnxdiffError(f"The converter for {converter.name} offers no examples to start a search from.")

    # What these load here is not loaded again by each copy of the worker.
    frameworks()
    catalogue.start(0)

    def source(op: str, origin: str, seeds: Callable[..., list[Seed]], *arguments: Any) -> Source:
        return Source(Place("", op, None, None), origin, partial(seeds, converter, *arguments))

    examples = catalogue.examples().items()
    found = [source(op, f"the example in the docstring of {op}", _of_example, op, run) for op, run in examples]
    for name, samples in catalogue.samples().items():
        found.append(
            source(f"{converter.name}.{name}", f"a test sample of {name}", _of_samples, converter, samples, None)
        )
    for other in other_converters(converter):
        for name, samples in theirs.samples().items() if (theirs := other.catalogue()) else ():
            origin = f"{other.name}'s test sample of {name}"
            for op, function in list(catalogue.functions(name).items())[:1]:
                found.append(source(op, origin, _of_samples, other, samples, function))
    # Python's subscripts have no docstring. Each first entry is a source, since few functions have as many forms.
    for access, entry in product((getitem, setitem), _SUBSCRIPTS):
        op = f"{converter.name}.Tensor.__{access.__name__}__"
        found.append(source(op, "a subscript", _of_subscripts, access, entry))
    return found


def _of_example(converter: Converter, op: str, run: Callable[[], None], draws: random.Random) -> list[Seed]:
    collector = _Collector(converter)
    with confined(), converter.default_device("cpu"), converter.listening(collector):
        run()
    own = [seed for seed in collector.seeds.values() if function_of(seed.place.op) == function_of(op)]
    return _some(own, draws)


def _of_samples(
    converter: Converter, author: Converter, samples: Callable[[], list[Any]], function: Any, draws: random.Random
) -> list[Seed]:
    """`function` takes the place of the one that the samples' `author` wrote them for."""

    def own(leaf: Any) -> Any:
        return converter.to_tensor(author.to_array(leaf), "cpu") if author.is_tensor(leaf) else leaf

    calls = []
    with confined(), suppress(Exception):
        drawn = samples()
        for written_for, args, kwargs in draws.sample(drawn, min(len(drawn), 2 * _MOST_SEEDS)):
            with suppress(Exception):
                args, kwargs = map_leaves((args, kwargs), own) if function else (args, kwargs)
                calls.append(partial(function or written_for, *args, **kwargs))
    seeds = _first_calls(converter, calls)
    return _some([Seed(x.operation, x.operands, x.place, borrowed=author is not converter) for x in seeds], draws)


def _of_subscripts(converter: Converter, access: Callable[..., Any], first: Any, draws: random.Random) -> list[Seed]:
    values = np.random.default_rng(draws.getrandbits(32))
    x = values.standard_normal((3, 4, 2), np.float32)

    def calls() -> Iterator[Callable[[], Any]]:
        for second in (*_SUBSCRIPTS, np.array([2, 0]), np.array([True, False, True, True])):
            with suppress(IndexError):
                stored = [np.asarray(values.standard_normal(x[first, second].shape, np.float32))] * (access is setitem)
                arguments = Inputs((x, (first, second), *stored)).map_arrays(lambda a: converter.to_tensor(a, "cpu"))
                yield partial(access, *arguments.args)

    return _first_calls(converter, list(calls()))


def _first_calls(converter: Converter, calls: Sequence[Callable[[], Any]]) -> list[Seed]:
    collector = _Collector(converter, first_only=True)
    with confined(), converter.listening(collector):
        for call in calls:
            with suppress(Exception):
                call()
    return list(collector.seeds.values())


def _some(seeds: list[Seed], draws: random.Random) -> list[Seed]:
    small = [seed for seed in seeds if sum(each.array.size for each in seed.operands) <= _MOST_ELEMENTS]
    return draws.sample(small, min(len(small), _MOST_SEEDS))
