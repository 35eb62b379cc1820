"""Fold what B keeps apart into A's one layer: a BatchNorm, parallel branches, or a bias before a BatchNorm.

A block is the layers that read one value and whose results are summed, each with the BatchNorm that follows it. Blocks
are paired by their largest kernels alone. A bare residual is never folded: a port that lacks it has a fault.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxdiff.conversion.formulas import Formula, called, entry, reshaped
from onnxdiff.core.capture import Call
from onnxdiff.core.graph import Graph
from onnxdiff.core.layout import squeezed
from onnxdiff.core.operations import label
from onnxdiff.match.uses import Use, uses_by_call

SUMS = ("add", "addn")
_LAYERS = ("conv", "convtranspose", "linear")


@dataclass(frozen=True)
class Branch:
    matrix: Use | None
    """None for a BatchNorm alone."""
    bias: str | None
    norm: Call | None
    statistics: Mapping[str, str]
    """The norm's parameters, by kind."""

    @property
    def keys(self) -> list[str]:
        return [
            *filter(None, [self.matrix.piece.parameter if self.matrix else None, self.bias]),
            *self.statistics.values(),
        ]


@dataclass(frozen=True)
class Block:
    main: Use
    branches: Sequence[Branch]
    """The one with the largest kernel comes first."""
    rescaled: bool
    """Another kind of normalisation follows it."""

    @property
    def keys(self) -> list[str]:
        return [key for branch in self.branches for key in branch.keys]


class NoConversion(Exception):
    """Why no weights of A's block give what B's computes."""


def blocks_of(graph: Graph) -> dict[str, Block]:
    """By the key of the largest kernel."""
    uses = uses_by_call(graph)
    sums: dict[tuple[str, str], list[Branch]] = defaultdict(list)
    taken: set[int] = set()

    def reader(value: str) -> Call | None:
        readers = graph.consumers[value]
        return readers[0] if len(readers) == 1 and value not in graph.outputs else None

    def whole(call: Call) -> dict[str, Use]:
        own = uses.get(call.index, [])
        plain = all(use.piece.parameter in call.inputs for use in own) and len(graph.data_inputs(call)) == 1
        return {use.kind: use for use in own} if plain else {}

    def statistics(call: Call | None) -> dict[str, str]:
        if not call or label(call.place.op) != "batchnorm" or call.arguments.get("act"):
            return {}
        found = {kind: use.piece.parameter for kind, use in whole(call).items()}
        return found if {"mean", "variance"} <= found.keys() and found["mean"] not in graph.capture.state else {}

    for call in graph.calls:
        if label(call.place.op) in _LAYERS and "matrix" in (own := whole(call)):
            norm = after if statistics(after := reader(call.outputs[0])) else None
            bias = own["shift"].piece.parameter if "shift" in own else None
            branch = Branch(own["matrix"], bias, norm, statistics(norm))
        elif call.index not in taken and statistics(call):
            branch = Branch(None, None, call, statistics(call))
        else:
            continue
        taken.add((branch.norm or call).index)
        end = (branch.norm or call).outputs[0]
        while (after := reader(end)) and label(after.place.op) in SUMS and after.index not in uses:
            end = after.outputs[0]
        sums[graph.data_inputs(call)[0], end].append(branch)
    blocks = {}
    for (_, end), branches in sums.items():
        branches.sort(key=lambda branch: -branch.matrix.piece.size if branch.matrix else 0)
        if main := branches[0].matrix:
            rescaled = any("norm" in label(call.place.op) for call in graph.next_computing(graph.producer[end]))
            blocks[main.piece.parameter] = Block(main, branches, rescaled)
    return blocks


def folded(a: Block, b: Block, unpaired: Collection[str]) -> dict[str, Formula]:
    """Formulas for the keys of A that no rearranging gives. Empty for blocks that need none."""
    own, other = a.branches[0], b.branches[0]
    single = len(a.branches) == len(b.branches) == 1
    if single and own.norm and other.norm:
        mean = entry(other.statistics["mean"])
        if other.bias and not own.bias:
            return {own.statistics["mean"]: f"{mean} - {entry(other.bias)}"}
        return {own.bias: f"0 * {mean}"} if own.bias and not other.bias else {}
    if len(a.branches) == len(b.branches) and not (single and other.norm and not a.rescaled):
        return {}
    try:
        if len(a.branches) > 1 or own.norm:
            raise NoConversion("its branches are not those of b, which can only be folded into one plain layer")
        if not own.bias and any(branch.bias or branch.norm for branch in b.branches):
            raise NoConversion(f"{a.main.call.place.module or 'the layer'} has no bias to hold the shift")
        formulas = {a.main.piece.parameter: _kernel(a.main, b)}
    except NoConversion:
        # A missing or extra BatchNorm is a difference that the comparison names itself.
        if single or not any(key in unpaired for key in a.keys + b.keys):
            return {}
        raise
    shifts = " + ".join(filter(None, map(_shift, b.branches)))
    return formulas | {own.bias: shifts} if own.bias and shifts else formulas


def _kernel(target: Use, block: Block) -> Formula:
    main, shape = block.main, block.main.piece.shape
    axis = int(label(main.call.place.op) == "convtranspose")
    if axis and main.call.arguments.get("groups", 1) != 1:
        raise NoConversion("a grouped transposed convolution is not folded")
    kernels = [branch.matrix.piece.shape for branch in block.branches if branch.matrix]
    if len({(len(each), *each[:2]) for each in kernels}) > 1:
        raise NoConversion("the branches group their channels differently")
    window = tuple(map(max, zip(*(each[2:] for each in kernels), strict=True)))
    if squeezed(target.piece.shape) != squeezed(shape[:2] + window):
        raise NoConversion(f"they need a kernel of shape {list(shape[:2] + window)}, not {list(target.piece.shape)}")
    terms = []
    for branch in block.branches:
        if use := branch.matrix:
            term, own = entry(use.piece.parameter) + ".T" * use.piece.transposed, use.piece.shape[2:]
            if any(size > 1 and x != y for size, x, y in zip(own, _dilation(use), _dilation(main), strict=True)):
                raise NoConversion("the branches have different dilations")
        else:
            own = (1,) * len(window)
            term = reshaped(f"eye({shape[0]}, {shape[1]})", shape[:2], shape[:2] + own)
        if any((wide - narrow) % 2 for wide, narrow in zip(window, own, strict=True)):
            raise NoConversion("the branches' kernels have no common centre")
        if branch.norm:
            term += " * " + called(
                f"({_scale(branch)})", "reshape", [-1 if x == axis else 1 for x in range(len(shape))]
            )
        widths = "".join(f", {(wide - narrow) // 2}" for wide, narrow in zip(window, own, strict=True))
        terms.append(term if own == window else f"pad({term}{widths})")
    kernel = " + ".join(terms)
    arranged = reshaped(f"({kernel})", shape[:2] + window, target.piece.shape) + ".T" * target.piece.transposed
    return kernel if arranged == f"({kernel})" else arranged


def _dilation(use: Use) -> list[int]:
    return np.resize(use.call.arguments.get("dilation", 1), len(use.piece.shape) - 2).tolist()


def _scale(branch: Branch) -> Formula:
    assert branch.norm
    keys, arguments = branch.statistics, branch.norm.arguments
    epsilon = arguments.get("eps", arguments.get("epsilon"))
    return f"{entry(keys['scale']) if 'scale' in keys else 1} / sqrt({entry(keys['variance'])} + {epsilon!r})"


def _shift(branch: Branch) -> Formula | None:
    bias, keys = branch.bias and entry(branch.bias), branch.statistics
    if not branch.norm:
        return bias
    centred = f"({bias} - {entry(keys['mean'])})" if bias else f"-{entry(keys['mean'])}"
    return f"{centred} * {_scale(branch)}" + (f" + {entry(keys['shift'])}" if "shift" in keys else "")
