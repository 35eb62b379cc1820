"""Judge a file's quantisation and float16. Each rounding runs alone, which gives its share of the outputs' error.

An error within a tensor's own step is rounding. These are faults:

1. A tensor is clipped by more than a step, or overflows float16, and that alone moves an output.
2. One part of a joined output is lost under the scale of another.
3. All roundings together leave little of an output.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx

from onnxdiff.core import protos
from onnxdiff.core.arrays import rms
from onnxdiff.core.place import Place
from onnxdiff.reference import tolerances
from onnxdiff.sides.onnx_side import OnnxSide
from onnxdiff.storage.onnx_halves import HALF
from onnxdiff.verify.deployed.simulation import Arrays, Simulation, output_error

_NO_NODE = onnx.NodeProto(op_type="Cast")
_RANKING_SECONDS = 120
_MOST_KEPT = 6
_ENOUGH = 0.75
"""Of the squared error. Removing that halves the error."""

Kind = Literal["clipped", "overflows", "loses a part", "loses its signal"]


@dataclass(frozen=True)
class Layer:
    """The roundings that go away together when some nodes are kept in float."""

    nodes: tuple[str, ...]
    place: Place
    roundings: tuple[str, ...]
    error: float
    """Of the outputs, with these roundings alone."""


@dataclass(frozen=True)
class Damage:
    kind: Kind
    layer: Layer
    tensor: str
    reach: tuple[float, float]
    """The least and the largest of the values that suffer."""
    grid: tuple[float, float, float] | None
    """Its step and its two ends."""


@dataclass(frozen=True)
class RoundingError:
    """What a file's roundings do to its outputs on this input."""

    formats: tuple[str, ...]
    exact: Arrays
    error: float
    layers: Sequence[Layer]
    """The worst first."""
    untried: int
    damage: Sequence[Damage]
    kept: Sequence[str]
    """The nodes to keep in float."""
    error_if_kept: float


def measure_rounding(side: OnnxSide) -> RoundingError | None:
    """None for a file that rounds nothing."""
    if not (side.form.roundings or side.halves):
        return None
    simulation = Simulation(side)
    roundings, exact = simulation.roundings, simulation.exact_values()
    error = output_error(exact, simulation.run(roundings))
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in roundings:
        groups[tuple(dict.fromkeys(node.name for node in simulation.owners(name)))].append(name)
    suspects = {name: found for name in roundings if (found := _suspicion(simulation, exact, name))}

    layers, deadline = [], time.monotonic() + _RANKING_SECONDS
    for nodes, names in groups.items():
        if time.monotonic() < deadline or not suspects.keys().isdisjoint(names):
            place = side.place_of([*simulation.owners(names[0]), *simulation.readers(names[0]), _NO_NODE][0])
            layers.append(Layer(nodes, place, tuple(names), output_error(exact, simulation.run(names))))
    damage = list(_damage(simulation, layers, suspects))
    layers.sort(key=lambda layer: -layer.error)

    kept = list(dict.fromkeys(node for each in damage for node in each.layer.nodes)) or _worth_keeping(layers)
    if error > tolerances.LOST and layers and not damage:
        worst = max(layers[0].roundings, key=lambda name: output_error(exact, simulation.run([name])))
        damage = [_described("loses its signal", simulation, layers[0], worst, exact[roundings[worst].source])]
    left = [name for nodes, names in groups.items() if not (nodes and set(nodes) <= set(kept)) for name in names]
    formats = {"float16" if rounding.grid is HALF else "quantised" for rounding in roundings.values()}
    outputs = {name: exact[name] for name in simulation.outputs}
    error_if_kept = output_error(exact, simulation.run(left))
    return RoundingError(
        tuple(sorted(formats)), outputs, error, layers, len(groups) - len(layers), damage, kept, error_if_kept
    )


def _suspicion(simulation: Simulation, exact: Arrays, name: str) -> tuple[Kind, np.ndarray] | None:
    """What the tensor's own values show, and the values that show it."""
    grid, values = simulation.roundings[name].grid, exact[simulation.roundings[name].source]
    if grid is None:
        return None
    beyond = np.where(np.isfinite(values), values - np.clip(values, grid.low, grid.high), 0)
    if grid is HALF:
        return ("overflows", values) if beyond.any() else None
    with np.errstate(all="ignore"):
        if rms(beyond / grid.step) > 1:
            return "clipped", values
    joining = simulation.maker(name)
    if joining and joining.op_type == "Concat" and simulation.is_returned(name):
        axis = protos.attributes(joining)["axis"]
        ends = np.cumsum([exact[operand].shape[axis] for operand in joining.input])
        for part in np.split(values, ends[:-1], axis):
            if rms(part - np.round(part / grid.step) * grid.step) > tolerances.LOST * rms(part):
                return "loses a part", part
    return None


def _damage(
    simulation: Simulation, layers: Sequence[Layer], suspects: Mapping[str, tuple[Kind, np.ndarray]]
) -> Iterator[Damage]:
    """In the order of the graph, since what follows a damaged tensor is often damaged too."""
    layer_of = {name: layer for layer in layers for name in layer.roundings}
    for name in filter(suspects.__contains__, [*simulation.stored, *simulation.makers]):
        (kind, values), layer = suspects[name], layer_of[name]
        if kind == "loses a part" or layer.error > tolerances.HARM:
            yield _described(kind, simulation, layer, name, values)


def _described(kind: Kind, simulation: Simulation, layer: Layer, name: str, own: np.ndarray) -> Damage:
    rounding = simulation.roundings[name]
    grid = rounding.grid
    limits = (float(grid.step.max()), float(grid.low.min()), float(grid.high.max())) if grid else None
    maker = simulation.maker(name)
    tensor = f"the result of {maker.name or maker.op_type}" if maker else f"the tensor {rounding.source}"
    return Damage(kind, layer, tensor, (float(np.nanmin(own)), float(np.nanmax(own))), limits)


def _worth_keeping(layers: Sequence[Layer]) -> list[str]:
    """Errors of separate roundings add in squares. Each step takes the nodes that remove most for their number."""
    kept: list[str] = []

    def removed(nodes: Sequence[str]) -> float:
        return sum(layer.error**2 for layer in layers if layer.nodes and set(layer.nodes) <= set(nodes))

    total = sum(layer.error**2 for layer in layers)
    while removed(kept) < _ENOUGH * total:
        longer = (list(dict.fromkeys([*kept, *layer.nodes])) for layer in layers[: 10 * _MOST_KEPT])
        choices = [nodes for nodes in longer if len(kept) < len(nodes) <= _MOST_KEPT]
        if not choices:
            break
        kept = max(choices, key=lambda nodes: (removed(nodes) - removed(kept)) / (len(nodes) - len(kept)))
    return kept
