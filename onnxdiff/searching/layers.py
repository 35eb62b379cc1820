"""A model as a graph of its distinct calls, and the mutations that replace, insert and alter its layers.

A mutated layer runs where the model has it. Its result goes on to the calls that really read it, with its values and
its strides. Each call on the way is a case of its own, so an alarm is about one call from the start.
"""

import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from onnxdiff.core.arrays import is_float
from onnxdiff.core.converter import Converter, Model, Operation, Tensor, Traits
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.nested import select
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place
from onnxdiff.errors import NotEvaluable
from onnxdiff.recording.places import user_line
from onnxdiff.recording.rerun import BaseListener
from onnxdiff.searching.cases import Case, Operand, Run, Seed
from onnxdiff.searching.mutations import Mutation
from onnxdiff.searching.resizing import resized
from onnxdiff.searching.seeds import Source, left_out, seed_of
from onnxdiff.sides.local import LocalSide
from onnxdiff.verify.single.invariants import is_view

KINDS = ("replacement", "insertion", "next")
_REMEMBERED = 64
"""Results whose readers are looked for. Holding all would take the memory of a training step."""


class Reader(NamedTuple):
    result: int
    call: int
    operand: int


@dataclass(frozen=True, kw_only=True)
class ModelCall(Source):
    places: list[Place] = field(default_factory=list)
    """All that make it. Calls are one if their operands differ only in their values."""
    readers: list[Reader] = field(default_factory=list)
    left_out: str | None = None
    """Why it is no seed."""


def model_calls(side: LocalSide, inputs: Inputs) -> list[ModelCall]:
    collector = _Graph(side.converter, side.model)
    side.run_with(collector, inputs)
    return collector.calls


class _Graph(BaseListener):
    def __init__(self, converter: Converter, model: Model) -> None:
        self._converter = converter
        self.calls: list[ModelCall] = []
        self._paths = {id(layer): path for path, layer in converter.modules(model).items()}
        self._stack = [""]
        self._numbers: dict[object, int] = {}
        self._makers: OrderedDict[int, tuple[Tensor, int, int]] = OrderedDict()
        """By a tensor's `id`: the tensor, which keeps that taken, the call that made it, and which result it is."""

    def module(self, module: Model, args: Sequence[Any], kwargs: Any, proceed: Callable[[], Any]) -> Any:
        self._stack.append(self._paths.get(id(module), self._stack[-1]))
        try:
            return proceed()
        finally:
            self._stack.pop()

    def call(self, operation: Operation, operands: Sequence[Tensor], proceed: Callable[[], Any]) -> Any:
        with self.paused():
            number, generators = self._number(operation, operands), self._converter.random_state()
            result = proceed()
            if self._converter.random_state() != generators:
                self.calls[number] = replace(self.calls[number], left_out="it draws random numbers", seeds=_none)
            self._connect(number, operands, select(result, self._converter.is_tensor))
        return result

    def _number(self, operation: Operation, operands: Sequence[Tensor]) -> int:
        line = user_line(self._converter.name, LocalSide.run_with.__code__)
        place, traits = Place(self._stack[-1], operation.name, *line), [*map(self._converter.traits, operands)]
        forms = ((x.shape, x.dtype, x.requires_grad, is_view(x) and (x.strides, x.offset > 0)) for x in traits)
        number = self._numbers.setdefault((operation.key or place, *forms), len(self.calls))
        if number == len(self.calls):
            why = left_out(operation)
            seeds: Any = _none if why else partial(_alone, self._seed(operation, operands, place))
            self.calls.append(ModelCall(place, f"the model's call of {_named(place)}", seeds, left_out=why))
        if place not in self.calls[number].places:
            self.calls[number].places.append(place)
        return number

    def _seed(self, operation: Operation, operands: Sequence[Tensor], place: Place) -> Seed:
        seed, traits = seed_of(self._converter, operation, operands, place), map(self._converter.traits, operands)
        return replace(seed, operands=tuple(map(_lying_as, seed.operands, traits)))

    def _connect(self, number: int, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        makers = {at: self._makers[id(x)][1:] for at, x in enumerate(operands) if id(x) in self._makers}
        made = [(number, at) for at in range(len(results))]
        if self.calls[number].left_out:
            made = list(makers.values())[:1]  # Values flow past it, as past a dropout that is switched off.
        else:
            for at, (maker, result) in makers.items():
                if (reader := Reader(result, number, at)) not in self.calls[maker].readers:
                    self.calls[maker].readers.append(reader)
        for tensor, maker_and_result in zip(results, made, strict=False):
            self._makers[id(tensor)] = (tensor, *maker_and_result)
        while len(self._makers) > _REMEMBERED:
            self._makers.popitem(last=False)


def _none(draws: random.Random) -> list[Seed]:
    return []


def _alone(seed: Seed, draws: random.Random) -> list[Seed]:
    return [seed]


def _named(place: Place) -> str:
    return f"{short_name(place.op)} in {place.module}" if place.module else short_name(place.op)


@dataclass(frozen=True)
class Flow:
    calls: Sequence[ModelCall]
    seed: Callable[[int], Seed]
    """Of one of `calls`, cut down."""
    layer: Callable[[int], Seed]
    """Another layer, by a draw."""
    run: Callable[[Case], Run]

    def through(self, at: int, case: Case, mutations: Sequence[Mutation]) -> Case:
        """The last call that these reach, from a case that stands where the call `at` does."""
        for each in mutations:
            if each.kind == "next":
                at, case = self._next(at, case, each.draw)
                continue
            layer = self.layer(each.draw)
            if each.kind == "replacement":
                value, words = case.operands[0], f"{short_name(layer.place.op)} in its place"
            else:
                value, words = self._result(case, 0), f"{short_name(layer.place.op)} inserted after it"
            fitted = len(layer.operands) > 1 or each.draw % 3 == 0
            case = _fed(layer, 0, value, fitted, (*case.changes, words))
        return case

    def _next(self, at: int, case: Case, draw: int) -> tuple[int, Case]:
        if not (readers := self.calls[at].readers):
            raise NotEvaluable("no call reads its result")
        reader = readers[draw % len(readers)]
        seed, value = self.seed(reader.call), self._result(case, reader.result)
        # Each call was cut down on its own, so only a call with no weights can take whatever shape comes.
        fitted = len(seed.operands) > 1 or draw % 3 > 0
        words = f"the result passed on to {_named(seed.place)}"
        return reader.call, _fed(seed, reader.operand, value, fitted, (*case.changes, words))

    def _result(self, case: Case, position: int) -> Operand:
        run = self.run(case)
        if run.fails:
            raise NotEvaluable("the call before it fails")
        position = min(position, len(run.results) - 1)
        return _lying_as(Operand(run.results[position]), run.step.results[position])


def _lying_as(operand: Operand, traits: Traits) -> Operand:
    return replace(operand, strides=traits.strides, offset=traits.offset) if is_view(traits) else operand


def _fed(seed: Seed, at: int, value: Operand, fitted: bool, changes: tuple[str, ...]) -> Case:
    """The seed with this value as one operand. Its weights take the value's dtype, as in a model that was cast."""
    own, dtype = seed.operands[at], value.array.dtype
    if not (is_float(dtype) and is_float(own.array.dtype) and value.array.size):
        raise NotEvaluable("only floats flow from one call to the next")
    operands = [
        replace(x, array=x.array.astype(dtype)) if x.array.dtype == own.array.dtype else x for x in seed.operands
    ]
    operands[at] = replace(resized(value, own.array.shape) if fitted else value, trained=own.trained)
    return Case(seed, tuple(operands), changes=changes, doubt=1 if operands[at].array.shape == own.array.shape else 2)
