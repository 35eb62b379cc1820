"""Read a recorded loop, on one rank or on several, and join everything that leads to one optimizer step.

Ranks with the same inputs are joined first, as shards of one model. Then those models and the accumulated calls are
joined, as pieces of one batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import hypot
from pathlib import Path

import numpy as np

from onnxdiff.core.capture import Capture
from onnxdiff.core.inputs import Inputs
from onnxdiff.errors import OnnxdiffError
from onnxdiff.ranks.accumulation import accumulated, scaled
from onnxdiff.ranks.assembly import join_parts
from onnxdiff.ranks.batches import arrays_in, divided, joined_inputs, same_inputs
from onnxdiff.ranks.collectives import check_collectives, is_open
from onnxdiff.ranks.parts import Part, all_same
from onnxdiff.storage.ranks import rank_folders
from onnxdiff.storage.reading import StoredCapture, read_capture
from onnxdiff.storage.steps import RANK, ranks_in, step_folder, steps_in
from onnxdiff.verify.gradients.scales import loss_scale, piece_scales

_JUDGED = "Data and tensor parallelism are judged. Pipeline and expert parallelism are not."


@dataclass(frozen=True)
class Batch:
    """The calls that lead to one optimizer step, each on every rank."""

    calls: Sequence[Sequence[Part]]

    @cached_property
    def groups(self) -> list[list[Part]]:
        """For each call, the ranks that have the same inputs in all calls."""
        teams: list[list[int]] = []
        for rank in range(len(self.calls[0])):
            if not (same := [x for x in teams if all(same_inputs(call[x[0]], call[rank]) for call in self.calls)]):
                teams += (same := [[]])
            same[0].append(rank)
        return [[call[rank] for rank in team] for call in self.calls for team in teams]

    @property
    def first(self) -> StoredCapture:
        return self.calls[0][0].stored

    @property
    def number(self) -> int:
        return self.first.options.step or 0

    @property
    def size(self) -> int:
        return sum(map(len, self.calls))

    @property
    def has_gradients(self) -> bool:
        return any(part.capture.gradients is not None for call in self.calls for part in call)

    def inputs(self) -> Inputs:
        parts = [group[0] for group in self.groups]
        return joined_inputs(parts, divided(parts, {}))

    def joined(self, other: Capture | None, scratch: Path) -> Part:
        parts = [join_parts(group, {}, other, scratch) for group in self.groups]
        whole = {path: other.tensors[name] for path, name in other.inputs.items()} if other else {}
        batch = divided(parts, whole)
        # Pieces that count otherwise than in the other run are weighed anew, so that only the loop is at fault.
        fitted = piece_scales([x.capture for x in parts], other) if other and parts[1:] else None
        scales = fitted or [1.0] * len(parts)
        if min(scales) != max(scales):
            parts = [x.holding(scaled(x.capture, y, scratch)) for x, y in zip(parts, scales, strict=True)]
        else:
            scales = [1.0] * len(parts)
        part = join_parts(parts, batch, other, scratch)
        factor = loss_scale(part.capture, other) if other else 1.0
        capture, replicas = scaled(part.capture, factor, scratch), len(parts) // len(self.calls)
        if capture.update and capture.update.calls != len(self.calls):
            capture = replace(capture, update=None)
        scales = [factor * scale for scale in scales]
        return part.holding(accumulated(capture, [capture], scratch, scales, ranks=part.ranks, replicas=replicas))

    def repeats_samples(self, other: "Batch") -> bool:
        """Whether every rank runs the whole model on the same samples, and the other run has more of those."""
        ranks, first = self.calls[0], self.calls[0][0]
        if len(self.groups) > len(self.calls) or not ranks[1:] or any(map(is_open, first.capture.calls)):
            return False
        sizes = [
            sum(x.size for group in each.groups for x in arrays_in(group[0].stored.inputs).values())
            for each in (self, other)
        ]
        return sizes[0] < sizes[1]


def batches_in(folder: Path) -> Iterator[tuple[tuple[int, int], Batch]]:
    """Each with the number of optimizer steps before it, and of batches since the last of those."""
    folders = rank_folders(folder) if ranks_in(folder) else [folder]
    calls: list[list[Part]] = []
    key = (-1, 0)
    if (folder / RANK).exists():
        raise OnnxdiffError(f"{folder} is one rank of a job. Name the folder that holds all its ranks.")
    for step in steps_in(folders[0]):
        call = [Part(read_capture(step_folder(each, step)), (rank,)) for rank, each in enumerate(folders)]
        _check(call, folder, step)
        call = _with_whole_updates(call)
        if not (calls and _accumulates(calls[-1][0], call[0])):
            if calls:
                yield key, Batch(calls)
            update = call[0].stored.options.update or 0
            calls, key = [], (update, key[1] + 1 if update == key[0] else 0)
        calls.append([replace(part, batch=len(calls)) for part in call])
    if calls:
        yield key, Batch(calls)


def _with_whole_updates(parts: list[Part]) -> list[Part]:
    """Each rank of a fully sharded job updates its own rows. Together they take the step that replicas would."""
    updates = [update for part in parts if (update := part.capture.update) and update.sharded]
    if len(updates) < len(parts):
        return parts
    first, clipping = updates[0], updates[0].clipping
    gradients = {name: np.sum([x.gradients[name] for x in updates], axis=0) for name in first.gradients}
    weights = {name: np.sum([x.weights[name] for x in updates], axis=0) for name in first.weights}
    if clipping:
        clipping = replace(clipping, norm=hypot(*(x.clipping.norm or 0.0 for x in updates if x.clipping)))
    whole = replace(first, gradients=gradients, weights=weights, clipping=clipping, sharded=False)
    return [part.changed(update=whole) for part in parts]


def _accumulates(earlier: Part, later: Part) -> bool:
    a, b = earlier.capture, later.capture
    if a.gradients is None or b.gradients is None or earlier.stored.options.update != later.stored.options.update:
        return False
    trained = (x.name for x in a.values.values() if x.kind == "parameter" and x.requires_grad)
    return not a.update and all(x in b.values and all_same([a.tensors[x], b.tensors[x]]) for x in trained)


def _check(parts: Sequence[Part], folder: Path, step: int) -> None:
    def weights(part: Part) -> set[str]:
        return {x.name for x in part.capture.values.values() if x.kind == "parameter"}

    def matrices(part: Part) -> set[str]:
        return {name for name in weights(part) if len(part.graph.shape(name)) > 1 and part.graph.consumers[name]}

    def ends(part: Part) -> list[set[str]]:
        return [set(part.capture.inputs), set(part.capture.outputs), set(part.capture.state)]

    first = parts[0]
    for before, part in pairwise(parts):
        where = f"In call {step} of {folder}, rank {part.ranks[0]}"
        if part.stored.options != first.stored.options or bool(part.capture.update) != bool(first.capture.update):
            raise OnnxdiffError(f"{where} is at another step or in another mode than rank 0. Record them alike.")
        same = weights(part) == weights(first) and matrices(part) == matrices(first)
        if not same or ends(part) != ends(first):
            raise OnnxdiffError(f"{where} runs other layers than rank 0. {_JUDGED}")
        results = [before.capture.tensors[x] for x in before.capture.outputs.values() if x in before.graph.producer]
        given = [x for x in arrays_in(part.stored.inputs).values() if x.size > 1 and x.any()]
        if not same_inputs(before, part) and any(all_same([x, y]) for x in results for y in given):
            raise OnnxdiffError(f"{where} takes the output of rank {before.ranks[0]}. {_JUDGED}")
    for part in parts:
        check_collectives(part)
