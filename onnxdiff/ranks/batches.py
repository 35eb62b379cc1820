"""Find how the parts divide the batch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.nested import leaves, map_leaves
from onnxdiff.errors import OnnxdiffError
from onnxdiff.ranks.parts import Part, all_same
from onnxdiff.ranks.placement import Joined, Shard


def arrays_in(inputs: Inputs) -> dict[str, np.ndarray]:
    return {path: x for tree in (inputs.args, inputs.kwargs) for path, x in leaves(tree) if isinstance(x, np.ndarray)}


def same_inputs(first: Part, second: Part) -> bool:
    a, b = arrays_in(first.stored.inputs), arrays_in(second.stored.inputs)
    return a.keys() == b.keys() and all(all_same([a[path], b[path]]) for path in a)


def divided(parts: Sequence[Part], whole: Mapping[str, np.ndarray]) -> dict[str, Shard]:
    """The inputs that hold samples, by path. They lie as in `whole`, the other model's inputs, if that has them all."""
    if len(parts) == 1:
        return {}
    own = [arrays_in(part.stored.inputs) for part in parts]
    if not own[0] or any(each.keys() != own[0].keys() for each in own):
        raise OnnxdiffError("The recorded calls take different arguments, so they are no pieces of one batch.")
    differing = [path for path in own[0] if not all_same([each[path] for each in own])] or list(own[0])[:1]
    count, axes = own[0][differing[0]].shape[:1], {}
    for path, array in own[0].items():
        shape = whole[path].shape if path in whole and whole[path].ndim == array.ndim else None
        longer = [axis for axis, size in enumerate(shape or ()) if size != array.shape[axis]]
        if longer or path in differing or (shape is None and array.shape[:1] == count):
            axes[path] = longer[0] if longer else 0
            if not Shard(axes[path]).fits(dict(enumerate(each[path].shape for each in own))):
                shapes = " and ".join(dict.fromkeys(str(list(each[path].shape)) for each in own))
                raise OnnxdiffError(
                    f"Input {path} differs between the recorded calls and has the shapes {shapes}, which do not join "
                    "into one batch. Pad all of a step's samples to one length."
                )
    rows = _rows(own, whole, axes) if axes.keys() <= whole.keys() else None
    return {path: Shard(axis, 1, rows) for path, axis in axes.items()}


def joined_inputs(parts: Sequence[Part], batch: Mapping[str, Shard]) -> Inputs:
    own, first = [arrays_in(part.stored.inputs) for part in parts], parts[0].stored.inputs

    def rebuilt(tree: object) -> object:
        paths = iter([path for path, _ in leaves(tree)])

        def whole(leaf: object) -> object:
            if (path := next(paths)) not in batch:
                return leaf
            return Joined(path, batch[path], dict(enumerate(x[path].shape for x in own))).of([x[path] for x in own])

        return map_leaves(tree, whole)

    return Inputs(rebuilt(first.args), rebuilt(first.kwargs))  # type: ignore[arg-type]


def _rows(
    own: Sequence[Mapping[str, np.ndarray]], whole: Mapping[str, np.ndarray], axes: Mapping[str, int]
) -> dict[int, list[int]] | None:
    """A sampler may deal the samples out in any order."""

    def samples(inputs: Mapping[str, np.ndarray]) -> list[tuple[bytes, ...]]:
        columns = [np.moveaxis(real(inputs[path]).astype(np.float32), axis, 0) for path, axis in axes.items()]
        return [tuple(x.tobytes() for x in row) for row in zip(*columns, strict=True)]

    try:
        free = defaultdict(list)
        for position, sample in enumerate(samples(whole)):
            free[sample].append(position)
        rows = {index: [free[sample].pop(0) for sample in samples(each)] for index, each in enumerate(own)}
    except (IndexError, ValueError):
        return None
    order = [row for each in rows.values() for row in each]
    return None if any(free.values()) or order == sorted(order) else rows
