"""Join the calls of several parts, line by line, into the calls of one model.

The parts either have the same inputs and may shard the weights, or have the same weights and divide the batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding
from onnxdiff.errors import NotEvaluable
from onnxdiff.ranks import collectives, partial_sums, sharding
from onnxdiff.ranks.axes import Fate, follow, strongest
from onnxdiff.ranks.fragments import Builder
from onnxdiff.ranks.graph import JoinedGraph, worst
from onnxdiff.ranks.parts import Part, Step, aligned_steps, all_same, outputs_agree
from onnxdiff.ranks.placement import Joined, Placement, Shard


class Joiner:
    """`batch` has the placements of the inputs, by path. It is empty for parts that have the same ones."""

    def __init__(self, parts: Sequence[Part], batch: Mapping[str, Shard], other: Capture | None, scratch: Path) -> None:
        self.parts, self.divides_batch, self._other = parts, bool(batch), other
        self.graph = JoinedGraph(scratch)
        self.values: dict[tuple[int, str], Joined] = {}
        self.members: dict[Joined, Mapping[int, str]] = {}
        self.shares: dict[Joined, float] = {}
        """For a value that `combine` made, the sum of the parts' shares."""
        self.findings: list[Finding] = []
        self.suspects: dict[Place, Finding] = {}
        self.guessed: list[str] = []
        self.lost: list[Place] = []
        self.unequal: dict[str, Place] = {}
        """The weights that differ though they are no shards, with the call that first uses each."""
        self.steps = aligned_steps(parts)
        self.step_of = {(index, call.index): step for step in self.steps for index, call in step.items()}
        self._partial: set[Joined] = set()
        self._unreduced: set[tuple[int, str]] = set()
        self._postponed: list[Step] = []
        first = parts[0].capture
        self._returns_the_same = other is not None and outputs_agree(first, other)
        for path, name in first.inputs.items():
            if (0, name) not in self.values and first.values[name].kind == "input":
                self.add(
                    {at: x.capture.inputs[path] for at, x in enumerate(parts)}, batch.get(path, "replicated"), name
                )
        for name in dict.fromkeys(x.name for p in parts for x in p.capture.values.values() if x.kind == "constant"):
            names = {index: name for index, part in enumerate(parts) if name in part.capture.values}
            self.add(names, "replicated" if all_same(self.arrays(names)) else "apart", name)

    def run(self) -> None:
        for step in self.steps:
            # A view of a weight waits for the call that uses it, which tells how the weight is sharded.
            if all(x.inputs and not any((at, y) in self.values for y in x.inputs) for at, x in step.items()):
                self._postponed.append(step)
                continue
            for index, call in step.items():
                for weight in self._weights_behind(index, call):
                    self._place_weight(weight, index, call)
            self._join(step)
        for name in (x.name for x in self.parts[0].capture.values.values() if x.kind == "parameter"):
            self._place_weight(name, 0, None)

    def arrays(self, names: Mapping[int, str]) -> list[np.ndarray]:
        return [self.parts[index].capture.tensors[name] for index, name in names.items()]

    def add(self, names: Mapping[int, str], placement: Placement, name: str | None = None) -> Joined:
        shapes = {index: self.parts[index].capture.values[own].shape for index, own in names.items()}
        placement = "apart" if isinstance(placement, Shard) and not placement.fits(shapes) else placement
        joined, first = Joined(name or f"%{len(self.graph.values)}", placement, shapes), next(iter(names))
        like = self.parts[first].capture.values[names[first]]
        like = replace(like, kind="constant") if like.kind == "parameter" and placement == "apart" else like
        self.graph.add_value(joined, like, joined.of(self.arrays(names)))
        self.values |= dict.fromkeys(names.items(), joined)
        self.members[joined] = names
        return joined

    def combine(self, names: Mapping[int, str], shares: Mapping[int, float], place: Place) -> Joined:
        """A new value that all parts share: the sum of these shares of theirs."""
        sources = {index: self.values[index, names[index]] for index in shares}
        like = self.graph.values[next(iter(sources.values())).name]
        shapes = {index: self.values[index, name].shapes[index] for index, name in names.items()}
        result = Joined(f"%{len(self.graph.values)}", "replicated", shapes)
        arrays = self.arrays({index: names[index] for index in shares})
        total = sum(x * y for x, y in zip(arrays, shares.values(), strict=True))
        self.graph.add_value(result, replace(like, kind="result"), np.asarray(total))

        def build(builder: Builder) -> list[str]:
            pieces = [(builder.piece(sources[index], index), share) for index, share in shares.items()]
            scaled = [x if y == 1 else builder.node("Mul", x, np.array(y, like.dtype)) for x, y in pieces]
            return [builder.reduced("sum", scaled, like.dtype)]

        inputs = tuple(dict.fromkeys(each.name for each in sources.values()))
        self.graph.add_call(Call(0, place, {}, inputs, ("tensor",) * len(inputs), (result.name,)), None, build)
        self.members[result], self.shares[result] = names, sum(shares.values())
        return result

    def concatenate(self, names: Mapping[int, str], shard: Shard, place: Place) -> Joined:
        """A new value that holds the parts' values as these shards."""
        sources = {key[0]: self.values[key] for key in names.items()}
        result = self.add(names, shard)

        def build(builder: Builder) -> list[str]:
            return [builder.join(result, [builder.piece(each, index) for index, each in sources.items()])]

        inputs = tuple(dict.fromkeys(each.name for each in sources.values()))
        self.graph.add_call(Call(0, place, {}, inputs, ("tensor",) * len(inputs), (result.name,)), None, build)
        return result

    def _weights_behind(self, index: int, call: Call) -> list[str]:
        """Those that have no placement yet, the matrices first."""
        part, found = self.parts[index], []
        for name in (x for x in call.inputs if (index, x) not in self.values):
            found += self._weights_behind(index, part.graph.producer[name]) if name in part.graph.producer else [name]
        return sorted(found, key=lambda name: -len(part.graph.shape(name)))

    def _place_weight(self, name: str, index: int, call: Call | None) -> None:
        if (index, name) in self.values:
            return
        part, everyone = self.parts[index], range(len(self.parts))
        # Where only one rank adds a bias, the others' copies of it are never trained.
        users = [at for at in everyone if self.divides_batch or self.parts[at].graph.consumers[name]]
        names = dict.fromkeys(users or everyone, name)
        differs, shard = not all_same(self.arrays(names)), None
        if call and not self.divides_batch:
            data = self._fates(index, call)[0]
            shard = sharding.lined_up(part, name, call, data) if data else None
            piece = sharding.is_piece(self.parts, name, self._other) if len(names) > 1 else False
            if not data and (differs if piece is None else piece):
                same = all(x.placement == "replicated" for y in call.inputs if (x := self.values.get((index, y))))
                if trace := sharding.starting(part, name, call, same_data=same):
                    shard = trace.shard
                    self.guessed += [name] * trace.lost
        own = part.capture.values[name]
        # Under tensor parallelism a buffer may well be a rank's own, as the first token of its vocabulary is.
        is_own = not (self.divides_batch or own.requires_grad or len(own.shape) > 1)
        joined = self.add(names, shard or ("apart" if differs and (is_own or not call) else "replicated"), name)
        self.values |= {(at, name): joined for at in everyone}
        if differs and call and not (shard or is_own):
            self.unequal[name] = call.place
            self.graph.repaired.add(name)
        for step in list(self._postponed):
            if all((at, x) in self.values for at, each in step.items() for x in each.inputs):
                self._postponed.remove(step)
                self._join(step)

    def _fates(self, index: int, call: Call) -> list[Fate]:
        capture = self.parts[index].capture
        held = [(at, self.values[index, x]) for at, x in enumerate(call.inputs) if (index, x) in self.values]
        held.sort(key=lambda entry: -self.graph.values[entry[1].name].size)
        found = [follow(capture, call, at, x.placement) for at, x in held if isinstance(x.placement, Shard)]
        return [strongest(each[position] for each in found) for position in range(len(call.outputs))]

    def _join(self, step: Step) -> None:
        index, call = next(iter(step.items()))
        operands = {at: [self.values[at, name] for name in each.inputs] for at, each in step.items()}
        results = [{at: each.outputs[position] for at, each in step.items()} for position in range(len(call.outputs))]
        audit = worst(self.parts[at].stored.audits[each.index] for at, each in step.items())
        exchanges, fates = collectives.is_open(call), self._fates(index, call)
        described = audit.confirms_fragment and not call.random
        shared = not exchanges and self._is_shared(step, operands, results, described=described)
        if "lost" in fates and collectives.kind_of(call) not in ("concat", "loss"):  # Those two join the pieces.
            self.lost.append(call.place)
        outputs = [
            self.add(names, "replicated" if shared else self._placement(step, names, fate))
            for names, fate in zip(results, fates, strict=True)
        ]
        roles = {x: y for at in step for x, y in zip(operands[at], step[at].roles, strict=False)}
        inputs = [*operands[index], *dict.fromkeys(x for at in step for x in operands[at] if x not in operands[index])]
        joined = replace(
            call,
            inputs=tuple(each.name for each in inputs),
            roles=tuple(roles.get(each, "input") for each in inputs),
            outputs=tuple(each.name for each in outputs),
        )

        def build(builder: Builder) -> list[str]:
            pieces = {at: [builder.piece(each, at) for each in operands[at]] for at in step}
            if exchanges:
                made = [collectives.exchanged(builder, self.parts, step, at, pieces) for at in step]
            else:
                made = [builder.run(each.fragment, pieces[at]) for at, each in step.items() if each.fragment]
            if len(made) < len(step) or any(len(each) != len(outputs) for each in made):
                raise NotEvaluable(call.opaque_reason or "it has no ONNX form on some rank")
            return [builder.join(each, [x[position] for x in made]) for position, each in enumerate(outputs)]

        self.graph.add_call(joined, None if exchanges else audit, None if shared else build)
        if not (self.divides_batch or exchanges):
            self._check_partial_sums(step, inputs, outputs, fates)

    def _is_shared(
        self,
        step: Step,
        operands: Mapping[int, Sequence[Joined]],
        results: Sequence[Mapping[int, str]],
        *,
        described: bool,
    ) -> bool:
        """Whether all parts compute the same here."""
        index, call = next(iter(step.items()))
        if any(x.placement != "replicated" for x in operands[index]):
            return False
        if any(operands[at] != operands[index] or each.fragment != call.fragment for at, each in step.items()):
            return False
        repaired = not self.graph.repaired.isdisjoint(x.name for x in operands[index])
        return described or repaired or all(all_same(self.arrays(names)) for names in results)

    def _placement(self, step: Step, names: Mapping[int, str], fate: Fate) -> Placement:
        index, call = next(iter(step.items()))
        if collectives.is_open(call):
            everyone = len(collectives.peers_of(self.parts, step, index)) == len(step)
            if collectives.kind_of(call) != "scatter":
                return "replicated" if everyone else "apart"
            self.lost.append(call.place)  # Any axis may have been moved to the front for it.
            return Shard(0)
        if not (call.fragment or self.divides_batch) and all_same(arrays := self.arrays(names)) and arrays[0].any():
            return "replicated"  # Code that was not recorded made a collective.
        return fate if isinstance(fate, Shard) else "apart"

    def _check_partial_sums(
        self, step: Step, inputs: Sequence[Joined], outputs: Sequence[Joined], fates: Sequence[Fate]
    ) -> None:
        index, call = next(iter(step.items()))
        weights = [self.values[index, x] for x in call.inputs if x in self.parts[index].graph.parameter_views]
        starts = fates[0] == "summed" and any(isinstance(each.placement, Shard) for each in weights)
        if outputs[0].placement != "apart" or not (starts or self._partial.intersection(inputs)):
            return
        self._partial.update(outputs)
        for check in (partial_sums.repeated_bias, partial_sums.wrong_offset):
            if suspect := check(self.parts, step, self.values):
                self.suspects[call.place] = suspect
        # Where the ranks return what the other model does, the sharding was more likely read wrongly.
        if starts and len(step) == len(self.parts) and not self._returns_the_same:
            found = partial_sums.missing_reduction(self.parts, index, call, lambda x: self.step_of[index, x.index])
            self._unreduced.update([(index, found[0])] if found else ())
            self.findings += [found[1]] if found else []
        if (index, call.outputs[0]) in self._unreduced:
            names = self.members[outputs[0]]
            total = self.combine(names, dict.fromkeys(names, 1), replace(call.place, op="onnxdiff.distributed.sum"))
            self.values |= dict.fromkeys(names.items(), total)
            self.graph.repaired.add(total.name)
