"""Join the parts' gradients and updates, and find where replicas' gradients part for good.

The gradient of a value that ranks with the same inputs share is either the same on all, or a partial sum on each.
A partial sum must be reduced before it reaches a weight, an input or an all-reduce of the forward pass.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from onnxdiff.core.arrays import real, relative_gap, rms
from onnxdiff.core.capture import Update
from onnxdiff.core.graph import moves
from onnxdiff.core.operations import is_collective
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding
from onnxdiff.core.text import listed
from onnxdiff.ranks.collectives import kind_of
from onnxdiff.ranks.join import Joiner
from onnxdiff.ranks.parts import Part, all_same, ranks_of
from onnxdiff.ranks.placement import Joined
from onnxdiff.recording.in_loop import RETURNED
from onnxdiff.reference import formats, tolerances


def differ(arrays: Sequence[np.ndarray], floor: float = 0.0) -> bool:
    limit = max(tolerances.VISIBLE, tolerances.GRADIENT_SCREEN * formats.unit_of(arrays))
    return any(x.shape != arrays[0].shape or relative_gap(arrays[0], x, floor) > limit for x in arrays[1:])


def _unequal(held: Mapping[Joined, Sequence[np.ndarray]]) -> list[str]:
    floor = tolerances.FAINT * max((rms(arrays[0]) for arrays in held.values()), default=0.0)
    return [value.name for value, arrays in held.items() if value.placement == "replicated" and differ(arrays, floor)]


class Gradients:
    def __init__(self, joiner: Joiner) -> None:
        self._joiner, self._parts = joiner, joiner.parts
        self._held = [_with_inner_results(part) for part in self._parts]
        self._updates = {index: x for index, part in enumerate(self._parts) if (x := part.capture.update)}

    def of(self, names: Mapping[int, str]) -> list[np.ndarray]:
        """Empty where no part has one."""
        if not any(name in self._held[index] for index, name in names.items()):
            return []
        arrays = self._joiner.arrays(names)
        return [self._held[at].get(x, np.zeros_like(y)) for (at, x), y in zip(names.items(), arrays, strict=True)]

    def joined(self) -> Iterator[tuple[str, np.ndarray]]:
        for value, names in self._joiner.members.items():
            if (arrays := self.of(names)) and value.placement != "apart":
                sums = value.placement == "replicated" and (self._joiner.divides_batch or differ(arrays))
                whole = np.sum(arrays, axis=0, dtype=arrays[0].dtype) if sums else value.of(arrays)
                yield value.name, np.asarray(whole / self._joiner.shares.get(value, 1), whole.dtype)

    def update(self) -> Update | None:
        if not self._updates:
            return None

        def joined(held: Mapping[Joined, Sequence[np.ndarray]]) -> dict[str, np.ndarray]:
            return {value.name: value.of(arrays) for value, arrays in held.items() if value.placement != "apart"}

        gradients, weights = (joined(self._by_weight(attrgetter(name))) for name in ("gradients", "weights"))
        first = next(iter(self._updates.values()))
        if first.clipping and any(gradients.get(name, x).shape != x.shape for name, x in first.gradients.items()):
            first = replace(first, clipping=replace(first.clipping, norm=None))
        return replace(first, gradients=gradients, weights=weights, before=self._joiner.graph.tensors)

    def findings(self) -> list[Finding]:
        ranks, place = ranks_of(self._parts), next((each.place for each in self._updates.values()), None)
        given = self._by_weight(attrgetter("gradients"))
        unequal = _unequal(given)
        if places := [] if self._joiner.divides_batch else self._unreduced(unequal):
            message = (
                f"An all-reduce is missing in the backward pass: on {ranks} the gradient of a value that they share is "
                "a partial sum here, and is passed back unreduced."
            )
            fix = "Sum that gradient over the ranks, in the backward of a custom function or in a hook."
            return [Finding("definition", message, place, phase="backward", fix=fix) for place in places]
        if unequal:
            message = f"The replicas on {ranks} give their optimizers different gradients for {listed(unequal, 3)}."
            fix = "Reduce the gradients over the ranks before the step, and leave no_sync out of the last call."
            return [Finding("definition", message, place, phase="backward", fix=fix)]
        # A step is far smaller than its weight. But Adam makes unlike steps of gradients that are only rounding.
        steps = self._by_weight(lambda x: {name: real(y) - real(x.before[name]) for name, y in x.weights.items()})
        steps = {x: y for x, y in steps.items() if all_same(given.get(x, [])) and x.name not in self._joiner.unequal}
        if unequal := _unequal(steps) or _unequal(self._by_weight(attrgetter("weights"))):
            message = f"The replicas on {ranks} take different steps from the same gradients, for {listed(unequal, 3)}."
            fix = "Give every rank's optimizer the same settings and state."
            return [Finding("definition", message, place, phase="step", fix=fix)]
        return []

    def _by_weight(self, pick: Callable[[Update], Mapping[str, np.ndarray]]) -> dict[Joined, list[np.ndarray]]:
        """What the updates hold for each weight, on the parts that use it. Where one holds nothing, that is zero."""
        groups, found = {index: pick(update) for index, update in self._updates.items()}, {}
        for name in dict.fromkeys(name for group in groups.values() for name in group):
            value = self._joiner.values[0, name]
            users = [index for index in value.shapes if index in groups]
            found[value] = [groups[x].get(name, np.broadcast_to(np.float32(0), value.shapes[x])) for x in users]
        return found

    def _differs(self, value: Joined) -> bool:
        return bool(arrays := self.of(self._joiner.members[value])) and differ(arrays)

    def _unreduced(self, weights: Sequence[str]) -> list[Place]:
        """Where the partial sums begin that reach these weights, an input or an all-reduce. It follows one part."""
        part, values = self._parts[0], self._joiner.values
        graph, places = part.graph, []

        def partial(name: str) -> bool:
            return values[0, name].placement == "replicated" and self._differs(values[0, name])

        waiting = [*weights, *filter(partial, part.capture.inputs.values())]
        for call in (each for each in graph.calls if kind_of(each) == "reduce" and partial(each.outputs[0])):
            source = call.inputs[0]
            while source not in self._held[0] and source in graph.producer and moves(graph.producer[source]):
                source = graph.producer[source].inputs[0]
            waiting += call.outputs if self._differs(values[0, source]) else ()
        seen = set(waiting)
        while waiting:
            name = waiting.pop()
            for call in graph.consumers[name]:
                if any(values[0, each].placement != "replicated" for each in call.outputs):
                    places.append(self._custom_function(name) or call.place)
                later = [each for each in call.outputs if each not in seen and partial(each)]
                seen.update(later)
                waiting += later
        return list(dict.fromkeys(places))

    def _custom_function(self, name: str) -> Place | None:
        """That which only handed this value on, and so is there for its backward."""
        producer = self._parts[0].graph.producer
        if name not in producer or (last := producer[name]).roles != (RETURNED,):
            return None
        while name in producer and moves(producer[name]) and producer[name].place.line == last.place.line:
            name = producer[name].inputs[0]
            if name in producer and producer[name].roles == (RETURNED,):
                break
        return None if name in producer and is_collective(producer[name].place.op) else last.place


def _with_inner_results(part: Part) -> dict[str, np.ndarray]:
    """A custom function's forward runs without gradients, so its last value has the gradient of what it returns."""
    held = dict(part.capture.gradients or {})
    for call in reversed(part.capture.calls):
        if call.roles == (RETURNED,) and call.outputs[0] in held:
            held.setdefault(call.inputs[0], held[call.outputs[0]])
    return held
