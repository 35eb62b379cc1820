"""Share exports among the steps of a loop in which sizes grow, as the cache of a decoder does.

The calls of a series are equal but for whole numbers, and those lie on one line. A few of them are exported. If the
numbers in their fragments lie on a line too, that gives the fragments of the others.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import gcd

import numpy as np
import onnx

from onnxdiff.core.arrays import is_constant
from onnxdiff.core.converter import Example
from onnxdiff.core.fragment import Fragment
from onnxdiff.core.place import Place
from onnxdiff.core.protos import to_array, to_tensor

_WHOLE_NUMBER = re.compile(r"(?<![\w.])-?\d+(?![\w.])")
_SHORTEST = 5
_MOST_NUMBERS = 16
"""A longer constant is data, and no shape, bound or list of axes."""

Numbers = tuple[int, ...]


@dataclass(frozen=True)
class Series:
    positions: Mapping[str, int]
    """Along the line, by the calls' keys, in order."""

    @property
    def samples(self) -> list[str]:
        """Both ends and the middle, and two neighbours: a remainder can be equal at the first three."""
        keys = list(self.positions)
        neighbours = min(pairwise(keys), key=lambda pair: self.positions[pair[1]] - self.positions[pair[0]])
        return sorted({keys[0], keys[len(keys) // 2], keys[-1], *neighbours}, key=self.positions.__getitem__)

    def models(self, exported: Mapping[str, Fragment | str]) -> Iterator[tuple[str, onnx.ModelProto]]:
        """Those of the calls that were not exported. There are none if the samples follow no line."""
        sampled = [self.positions[key] for key in self.samples]
        fragments = [each for key in self.samples if isinstance(each := exported[key], Fragment)]
        if len(fragments) < len(sampled):
            return
        forms, numbers = zip(*map(_taken_apart, fragments), strict=True)
        if any(form != forms[0] for form in forms[1:]):
            return
        start, end, first, last = sampled[0], sampled[-1], numbers[0], numbers[-1]
        slopes = [(y - x) // (end - start) for x, y in zip(first, last, strict=True)]

        def at(position: int) -> Numbers:
            return tuple(x + slope * (position - start) for x, slope in zip(first, slopes, strict=True))

        if tuple(map(at, sampled)) != numbers:
            return
        for key, position in self.positions.items():
            if key not in exported:
                model = onnx.ModelProto()
                model.CopyFrom(forms[0])
                _exchange(model, iter(at(position)))
                yield key, model


def find_series(examples: Mapping[str, Example], places: Mapping[str, Place]) -> Iterator[Series]:
    groups: dict[Hashable, dict[str, Numbers]] = defaultdict(dict)
    for key, example in examples.items():
        types = [(each.shape, each.dtype) for each in (*example.traits, *example.results)]
        text = repr((example.operation.key, types))
        numbers = tuple(map(int, _WHOLE_NUMBER.findall(text)))
        groups[places[key], _WHOLE_NUMBER.sub("#", text), example.written][key] = numbers
    for group in groups.values():
        # One line of source can make several series, as for keys and values of two widths.
        while len(group) >= _SHORTEST and len(positions := _longest_line(group)) >= _SHORTEST:
            yield Series(positions)
            group = {key: numbers for key, numbers in group.items() if key not in positions}


def _longest_line(points: Mapping[str, Numbers]) -> dict[str, int]:
    """Of the lines through the last point. The first is often a prompt, which is unlike the steps behind it."""
    *others, last = points
    lines: dict[Numbers, dict[str, int]] = defaultdict(lambda: {last: 0})
    for key in others:
        offsets = [x - y for x, y in zip(points[key], points[last], strict=True)]
        # Keys that are too alike to tell apart here have no offset, and stay out.
        if position := gcd(*offsets) * int(np.sign(next(filter(None, offsets), 0))):
            lines[tuple(offset // position for offset in offsets)][key] = position
    longest = max(lines.values(), key=len, default={})
    return dict(sorted(longest.items(), key=lambda entry: entry[1]))


def _taken_apart(fragment: Fragment) -> tuple[onnx.ModelProto, Numbers]:
    """The model with ones for its whole numbers, and those numbers."""
    model = onnx.load_from_string(fragment.data)
    graph, stored = model.graph, {tensor.name: tensor for tensor in fragment.model.graph.initializer}
    # Equal constants are stored once, and two may be equal at one step only. So each use gets its own.
    del graph.initializer[:]
    for node in graph.node:
        for position, name in enumerate(node.input):
            if name in stored:
                graph.initializer.append(stored[name])
                graph.initializer[-1].name = node.input[position] = f"constant {len(graph.initializer)}"
    return model, _exchange(model, iter(()))


def _exchange(model: onnx.ModelProto, new: Iterator[int]) -> Numbers:
    """Put other numbers into its shapes and its short lists of integers, and give the ones that were there."""
    old: list[int] = []

    def exchanged(numbers: Sequence[int]) -> list[int]:
        old.extend(numbers)
        return [next(new, 1) for _ in numbers]

    for value in (*model.graph.input, *model.graph.output):
        for axis in value.type.tensor_type.shape.dim:
            [axis.dim_value] = exchanged([axis.dim_value])
    for tensor in model.graph.initializer:
        array = to_array(tensor)
        if array.dtype == np.int64 and array.size <= _MOST_NUMBERS:
            array = np.array(exchanged(array.ravel().tolist()), np.int64).reshape(array.shape)
        elif array.dtype != np.int64 and is_constant(array):
            array = np.full(exchanged(array.shape), array.flat[0])
        tensor.CopyFrom(to_tensor(array, tensor.name))
    return tuple(old)
