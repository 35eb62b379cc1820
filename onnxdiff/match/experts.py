"""Pair the weights of a mixture of experts, whether they are listed or stacked, and whichever of them ran.

One expert stands for all while the weights are paired. Each of its pairs then holds for every expert.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph
from onnxdiff.core.operations import LOOKUPS, label
from onnxdiff.match.packing import matrix_sizes
from onnxdiff.match.slices import WeightSlice
from onnxdiff.match.uses import Use, widen_excerpts

Uses = dict[int, list[Use]]
PRODUCTS = frozenset({"groupedmm", "groupedmmfallback", "matmul", "baddbmm", "einsum", "linear"})
_NUMBERED = re.compile(r"(.*\.)(\d+)((?:\.\D[^.]*)*)")


@dataclass(frozen=True)
class Bank:
    """One weight of all experts, in one pass through them."""

    first: Use
    """That of the first expert that ran."""
    number: int
    names: tuple[str, ...]
    """Each expert's parameter. A stack is the same for all."""
    calls: Mapping[int, Call]
    """By expert, where each has a call of its own."""
    stride: int = 0
    """The size of one expert in a stack."""

    def use_of(self, expert: int, part: WeightSlice) -> Use:
        """What this part of the first expert's weight is in another."""
        shifted = (first + (expert - self.number) * self.stride for first in part.offsets[:1])
        piece = replace(part, parameter=self.names[expert], offsets=(*shifted, *part.offsets[1:]))
        return Use(self.calls.get(expert, self.first.call), piece, self.first.kind)


class Experts:
    """The banks of one graph."""

    def __init__(self, graph: Graph, uses: Uses) -> None:
        self._graph, self._uses = graph, uses
        levels = matrix_sizes(graph, uses).levels
        found: dict[tuple[tuple[str, ...], int], list[tuple[int, Use, Use]]] = defaultdict(list)
        for use in (use for listed in uses.values() for use in listed):
            if member := self._stacked(use) or self._listed(use):
                names, expert, own = member
                found[names, levels[use.call.index]].append((expert, own, use))
        ran: dict[tuple[str, ...], set[int]] = defaultdict(set)
        for (names, _), members in found.items():
            ran[names].update(expert for expert, *_ in members)
        # Layers in a list run one after the other, and all of them. Experts run side by side, or not at all.
        beside = {names for (names, _), members in found.items() if len({expert for expert, *_ in members}) > 1}
        self.banks: list[tuple[Bank, list[Use]]] = []
        self.routed = False
        for (names, _), members in found.items():
            (number, first, _), stacked = members[0], names[0] == names[-1]
            chosen = self._follows_choice(first.call, levels)
            if stacked or names in beside or (chosen and len(ran[names]) < len(names)):
                calls = {expert: own.call for expert, own, _ in reversed(members)}
                bank = Bank(first, number, names, calls, graph.size(names[0]) // len(names) * stacked)
                self.banks.append((bank, [use for *_, use in members]))
                self.routed |= stacked or chosen

    def keep_shared(self, other: "Experts") -> None:
        """Keep the banks for which the other side has as many experts. Mere parallel branches pair as usual."""
        counts = {len(bank.names) for bank, _ in other.banks if self.routed or other.routed}
        self.banks = [(bank, uses) for bank, uses in self.banks if len(bank.names) in counts]

    def uses(self) -> Uses:
        """The graph's uses, with one in place of each bank's."""
        uses = self._uses
        dropped = {(use.call.index, use.piece.parameter) for _, members in self.banks for use in members}
        kept: Uses = defaultdict(list)
        for use in (use for listed in uses.values() for use in listed):
            if (use.call.index, use.piece.parameter) not in dropped:
                kept[use.call.index].append(use)
        for bank, _ in self.banks:
            kept[bank.first.call.index].append(bank.first)
        return widen_excerpts(self._graph, kept, {bank.names[0] for bank, _ in self.banks if bank.stride})

    def bank_of(self, use: Use) -> Bank | None:
        return next(
            (
                bank
                for bank, _ in self.banks
                if bank.first.call is use.call and bank.first.piece.parameter == use.piece.parameter
            ),
            None,
        )

    def _listed(self, use: Use) -> tuple[tuple[str, ...], int, Use] | None:
        values, name = self._graph.capture.values, use.piece.parameter
        if (parts := _NUMBERED.fullmatch(name)) is None:
            return None
        names: list[str] = []
        while (sibling := f"{parts[1]}{len(names)}{parts[3]}") in values and values[sibling].shape == values[
            name
        ].shape:
            names.append(sibling)
        return (tuple(names), int(parts[2]), use) if len(names) > max(int(parts[2]), 1) else None

    def _stacked(self, use: Use) -> tuple[tuple[str, ...], int, Use] | None:
        graph, name, operation = self._graph, use.piece.parameter, label(use.call.place.op)
        shape, index = graph.shape(name), use.piece.index
        if len(shape) not in (2, 3) or shape[0] < 2 or not graph.capture.values[name].requires_grad:
            return None
        is_bias = len(shape) == 2 and "bias" in name.rpartition(".")[2] and self._beside_stack(name)
        if not is_bias and (len(shape) == 2 or operation not in PRODUCTS | LOOKUPS):
            return None
        stride, call = graph.size(name) // shape[0], use.call
        if index is None or index.size > stride:  # It takes all experts at once.
            index = np.arange(stride).reshape(shape[1:]) if index is None else np.squeeze(index)[0]
            call = next(graph.next_computing(call), call) if operation in LOOKUPS else call
            index = index.T if not is_bias and self._has_features_last(call, name) else index
        if (expert := int(index.min()) // stride) != int(index.max()) // stride:
            return None
        own = Use(call, WeightSlice.at(name, index), "shift" if is_bias else "matrix")
        return (name,) * shape[0], expert, own

    def _beside_stack(self, name: str) -> bool:
        module, count = name.rpartition(".")[0], self._graph.shape(name)[0]
        values = self._graph.capture.values.values()
        return any(len(x.shape) == 3 and x.shape[0] == count and x.name.rpartition(".")[0] == module for x in values)

    def _has_features_last(self, product: Call, name: str) -> bool:
        position = next((n for n, value in enumerate(product.inputs) if name in self._behind(value)), 0)
        if isinstance(equation := product.arguments.get("equation"), str):
            operands, _, result = equation.replace(" ", "").partition("->")
            return operands.split(",")[position][-1] in result
        return (position > 0) != bool(product.arguments.get("transpose_y" if position else "transpose_x"))

    def _behind(self, value: str) -> Iterator[str]:
        """The value, and those of which it is a view or an excerpt."""
        yield value
        call = self._graph.producer.get(value)
        if call and call.inputs and (not self._graph.computes(call) or label(call.place.op) in LOOKUPS):
            yield from self._behind(call.inputs[0])

    def _follows_choice(self, call: Call, levels: Mapping[int, int]) -> bool:
        """Whether a router has picked something shortly before: an index or a mask that weights went into."""
        graph, level = self._graph, levels[call.index]
        if any(0 <= call.index - each.before_call < 8 for each in graph.capture.readouts):
            return True
        waiting, seen = [call], {call.index}
        while waiting:
            for value in waiting.pop().inputs:
                before = graph.producer.get(value)
                if before and before.index not in seen and levels[before.index] >= max(level - 2, 1):
                    if not is_float(graph.capture.values[value].dtype):
                        return True
                    seen.add(before.index)
                    waiting.append(before)
        return False
