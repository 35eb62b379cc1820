"""Judge a batch whose pieces are padded to different lengths, and so join into no one run.

No calls can be paired then. What is compared is each sample's output, and the gradients of all weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxdiff.core.arrays import real, relative_gap, same_values
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import CALLS, GRADIENTS, MODEL_GRADIENTS, Agrees, Claim
from onnxdiff.core.report import Finding, SideName, opposite
from onnxdiff.core.result import Result, claimed, unknown
from onnxdiff.errors import OnnxdiffError
from onnxdiff.match.outputs import pair_outputs
from onnxdiff.ranks.accumulation import accumulated, scaled
from onnxdiff.ranks.batches import arrays_in
from onnxdiff.ranks.job import Batch
from onnxdiff.ranks.parts import Part, all_same
from onnxdiff.recording.trainer import Arrays
from onnxdiff.storage.reading import StoredCapture
from onnxdiff.verify.gradients.comparison import gradient_limit
from onnxdiff.verify.gradients.scales import piece_scales

_Sample = tuple[int, int]
"""A piece, and a row of it."""
_LEAD = "The pieces of the batch are padded to different lengths, so the calls were not compared one by one"


def is_ragged(batch: Batch) -> bool:
    """Whether its pieces each run the whole model, on inputs that differ in more than their number of samples."""
    shapes = {tuple(x.shape[1:] for x in arrays_in(group[0].stored.inputs).values()) for group in batch.groups}
    return len(shapes) > 1 and len(batch.groups) == batch.size


def judge_ends(
    batches: Mapping[SideName, Batch], split: SideName, scratch: Path
) -> tuple[dict[SideName, StoredCapture], Result]:
    """For each side a capture that holds its whole update, and the claims about the outputs and the gradients."""
    own, other = ([group[0] for group in batches[side].groups] for side in (split, opposite(split)))
    samples = _paired_samples(own, other)
    whole = _summed(batches[opposite(split)], [1.0] * len(other), scratch)
    summed = whole.capture.update.accumulation if whole.capture.update else None
    scales = summed and piece_scales([x.capture for x in own], replace(whole.capture, gradients=summed.gradients))
    stored = {split: _summed(batches[split], scales or [1.0] * len(own), scratch), opposite(split): whole}
    unjudged = any(part.capture.state or part.capture.readouts for part in (*own, *other))
    if not scales or unjudged or not _outputs_agree(own, other, samples, scales):
        return stored, unknown(CALLS, f"{_LEAD}, and the results differ or are incomplete. Pad them to one length.")
    if not all(map(_replicas_agree, batches.values())):
        return stored, unknown(CALLS, f"{_LEAD}, and the ranks take different steps. Pad them to one length.")
    claim = Claim((CALLS, GRADIENTS, MODEL_GRADIENTS), Agrees("the outputs and the weights' gradients are equal"))
    note = Finding("unexplained", f"{_LEAD}. The outputs and the weights' gradients agree on this batch.")
    return stored, claimed(claim) + Result(notes=(note,))


def _summed(batch: Batch, scales: Sequence[float], scratch: Path) -> StoredCapture:
    last, parts = batch.calls[-1][0], [group[0] for group in batch.groups]
    pieces = [scaled(part.capture, scale, scratch) for part, scale in zip(parts, scales, strict=True)]
    ranks, replicas = tuple(range(len(batch.calls[0]))), len(parts) // len(batch.calls)
    return last.holding(accumulated(last.capture, pieces, scratch, scales, ranks=ranks, replicas=replicas)).stored


def _paired_samples(own: Sequence[Part], other: Sequence[Part]) -> list[tuple[_Sample, _Sample]]:
    def samples(parts: Sequence[Part]) -> dict[_Sample, Arrays]:
        found: dict[_Sample, Arrays] = {}
        for index, part in enumerate(parts):
            arrays = {path: x for path, x in arrays_in(part.stored.inputs).items() if x.ndim}
            for row in range(min(map(len, arrays.values()))):
                found[index, row] = {path: np.asarray(x[row]) for path, x in arrays.items()}
        return found

    def same(a: Arrays, b: Arrays) -> bool:
        return a.keys() == b.keys() and all(a[x].ndim == b[x].ndim and same_values(*_cropped(a[x], b[x])) for x in a)

    mine, free, pairs = samples(own), samples(other), []
    # A short sample may be the start of a long one, so the long ones choose first.
    for key in sorted(mine, key=lambda each: -sum(x.size for x in mine[each].values())):
        if partner := next((each for each in free if same(mine[key], free[each])), None):
            pairs.append((key, partner))
            del free[partner]
    if free or len(pairs) < len(mine):
        raise OnnxdiffError(
            "The recorded calls take inputs of different lengths, which are not the other run's samples with more or "
            "less padding at their ends. Give both runs the same samples, and pad those of a step to one length."
        )
    return pairs


def _cropped(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    shared = tuple(slice(min(x, y)) for x, y in zip(a.shape, b.shape, strict=True))
    return np.asarray(a[shared]), np.asarray(b[shared])


def _outputs_agree(
    own: Sequence[Part], other: Sequence[Part], samples: Sequence[tuple[_Sample, _Sample]], scales: Sequence[float]
) -> bool:
    first = own[0].capture, other[0].capture
    paths = [{name: path for path, name in capture.outputs.items()} for capture in first]
    limit = gradient_limit(x for capture in first for x in (capture.gradients or {}).values())
    for pair in pair_outputs(*first):
        if not (pair.a and pair.b):
            return False
        ends = [(own, paths[0][pair.a]), (other, paths[1][pair.b])]
        a, b = ([x.capture.tensors[x.capture.outputs[path]] for x in parts] for parts, path in ends)
        if a[0].size == b[0].size == 1:
            losses, theirs = ([_weighed(x.capture, path) for x in parts] for parts, path in ends)
            compared = [(np.array(np.dot(losses, scales)), np.array(sum(theirs)))]
        elif a[0].ndim == b[0].ndim and sum(map(len, a)) == sum(map(len, b)) == len(samples):
            compared = [(np.asarray(a[i][row]), np.asarray(b[j][at])) for (i, row), (j, at) in samples]
        else:
            return False
        if not all(np.isfinite(x).any() and relative_gap(*_cropped(x, y)) <= limit for x, y in compared):
            return False
    return True


def _weighed(capture: Capture, path: str) -> float:
    """A piece's loss, as much as the loop makes it count."""
    name = capture.outputs[path]
    return real(capture.tensors[name]).item() * real((capture.gradients or {}).get(name, np.array(np.nan))).item()


def _replicas_agree(batch: Batch) -> bool:
    updates = [update for part in batch.calls[-1] if (update := part.capture.update)]
    return all(all_same([each.weights[name] for each in updates]) for name in updates[0].weights) if updates else False
