"""Work out along which axis a weight is sharded, from the call that first uses it.

1. If that call's data is sharded, the weight is sharded along the axis that lines up with it. So a bias of zeros is.
2. Otherwise a matrix starts a shard if the other model's is larger, or failing that if it differs between ranks. Its
   output axis is sharded if all ranks have the same data, and else its input axis. So is that of a table whose rows
   are summed over the ranks: a vocabulary.
3. A packed matrix has as many blocks as make the later slices fall between them.
"""

from collections.abc import Sequence
from heapq import heappop, heappush

from onnxdiff.core.capture import Call, Capture
from onnxdiff.ranks.axes import Fate, follow, strongest
from onnxdiff.ranks.collectives import kind_of
from onnxdiff.ranks.parts import Part
from onnxdiff.ranks.placement import Shard

_MOST_CALLS = 200  # more than lie between a column-parallel layer and its row-parallel one
_MOST_BLOCKS = 4


class Trace:
    """Where a weight's axis goes, if it is sharded."""

    def __init__(self, part: Part, weight: str, shard: Shard) -> None:
        self.shard, self.fates = shard, dict[str, Fate]({weight: shard})
        self.lost = self.reduced = False
        waiting = [call.index for call in part.graph.consumers[weight]]
        seen = set(waiting)
        for _ in range(_MOST_CALLS):
            if not waiting:
                break
            call = part.capture.calls[heappop(waiting)]
            if kind := kind_of(call):
                self.reduced |= kind == "reduce"
                continue
            sharded = [(at, x) for at, name in enumerate(call.inputs) if isinstance(x := self.fates.get(name), Shard)]
            found = zip(*(follow(part.capture, call, *each) for each in sharded), strict=True)
            for name, fates in zip(call.outputs, found, strict=True):
                self.fates[name] = fate = strongest(fates)
                self.lost |= fate == "lost"
                for later in part.graph.consumers[name] if isinstance(fate, Shard) else ():
                    if later.index not in seen:
                        seen.add(later.index)
                        heappush(waiting, later.index)


def lined_up(part: Part, weight: str, call: Call, data: Fate) -> Shard | None:
    """`data` is what becomes of the sharded axis of the call's other operands."""
    shape, result = part.capture.values[weight].shape, call.outputs[0]
    for axis in range(len(shape)):
        fate = Trace(part, weight, Shard(axis)).fates.get(result)
        if isinstance(data, Shard) and isinstance(fate, Shard) and fate.axis == data.axis:
            if shape[axis] == part.capture.values[result].shape[data.axis]:
                return Shard(axis, data.blocks)
        elif data == fate == "summed" and len(shape) > 1:
            return Shard(axis)
    return None


def starting(part: Part, weight: str, call: Call, *, same_data: bool) -> Trace | None:
    """For a weight that is a piece, in a call whose data is not sharded."""
    shape, result = part.capture.values[weight].shape, call.outputs[0]
    traces = [Trace(part, weight, Shard(axis)) for axis in range(len(shape))]
    summed = [each for each in traces if each.fates.get(result) == "summed"]
    looks_up = any(value.dtype.startswith("int") for value in part.values(call.inputs))
    kept = [x for x in traces if isinstance(x.fates.get(result), Shard) and not (looks_up and x.reduced)]
    if len(shape) < 2 or not summed:
        return None
    if not (kept and same_data):
        return summed[0]
    axis = kept[0].shard.axis
    packed = (Trace(part, weight, Shard(axis, n)) for n in range(2, _MOST_BLOCKS + 1) if shape[axis] % n == 0)
    return next((each for each in packed if not each.lost), kept[0]) if kept[0].lost else kept[0]


def is_piece(parts: Sequence[Part], weight: str, other: Capture | None) -> bool | None:
    """Whether the other model has a weight of all ranks' size together, or one of one rank's. None if it is unclear."""
    if other is None:
        return None
    sizes = [part.capture.values[weight].size for part in parts]
    own, theirs = (
        [value.size for value in each.values.values() if value.kind == "parameter"]
        for each in (parts[0].capture, other)
    )
    if sum(own) == sum(theirs):
        return False
    if weight in other.values and other.values[weight].size in (sizes[0], sum(sizes)):
        theirs = [other.values[weight].size]
    return None if (sizes[0] in theirs) == (sum(sizes) in theirs) else sum(sizes) in theirs
