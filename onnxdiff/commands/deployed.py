"""What `compare` and `check` add for a side that is an exported file."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from operator import methodcaller

import numpy as np

from onnxdiff.commands.options import Request
from onnxdiff.commands.trials import of_trial
from onnxdiff.conversion.plan import Plan
from onnxdiff.core.arrays import gap
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import Waived, Witness
from onnxdiff.core.mode import output_name
from onnxdiff.core.operations import label
from onnxdiff.core.report import OTHER_SHAPES, SIDES, SideName, opposite
from onnxdiff.core.result import Result
from onnxdiff.diagnose.diagnosis import diagnose
from onnxdiff.diagnose.gaps import gap_between
from onnxdiff.match.outputs import pair_outputs
from onnxdiff.reference import tolerances
from onnxdiff.sides.onnx_side import OnnxSide
from onnxdiff.sides.side import Side
from onnxdiff.verify.deployed.axes import verify_axis
from onnxdiff.verify.deployed.claims import ROUNDED, is_deployed, verify_deployed
from onnxdiff.verify.selection import Selection
from onnxdiff.verify.verdict import verdict_of

_DOING = "reading the file's quantisation"
_CEILINGS = {"relu": np.inf, "relu6": 6.0, "hardtanh": 6.0, "clip": 6.0, "clamp": 6.0}


def in_float(
    sides: Mapping[SideName, Side], a: Capture, b: Capture, plan_of: Callable[[Capture, Capture], Plan]
) -> tuple[Capture, Capture]:
    """The captures, with a quantised file as the float model that it stands for.

    Where a weight of the other side rounds to the file's, the file takes it. The regions then have their usual bounds.
    A model that quantises in its own code is compared with the file as that is.
    """
    captures = dict(zip(SIDES, (a, b), strict=True))
    quantised = [name for name in SIDES if _quantises(captures[name])]
    if not all(is_deployed(captures[name], sides[name]) for name in quantised):
        return a, b
    rounded = {}
    for name in quantised:
        ceilings = None if opposite(name) in quantised else _ceilings(captures[name], captures[opposite(name)])
        rounded[name] = sides[name].with_file(methodcaller("use_float_form", ceilings), _DOING)
        captures[name] = sides[name].capture()
    for name in quantised:
        side, own, other = sides[name], captures[name], captures[opposite(name)]
        offered = plan_of(own, other).weights(own, other)
        weights = ((key, offered[key]) for key in rounded[name] if key in offered)
        side.load_weights({key: x for key, x in weights if side.with_file(partial(_stands_for, key, x), _DOING)})
        captures[name] = side.capture()
    for name in (name for name in SIDES if is_deployed(captures[name], sides[name])):
        if unclamped := _unclamped(captures[name], captures[opposite(name)], plan_of):
            sides[name].load_weights(unclamped)
            captures[name] = sides[name].capture()
    return captures["a"], captures["b"]


def _unclamped(file: Capture, model: Capture, plan_of: Callable[[Capture, Capture], Plan]) -> dict[str, np.ndarray]:
    """The model's weights in float16, where the file's differ from those only by a converter's least value."""
    halves = [name for name, value in file.values.items() if (value.kind, value.dtype) == ("parameter", "float16")]
    offered = plan_of(file, model).weights(file, model) if halves else {}
    weights = ((name, offered[name]) for name in halves if name in offered)
    return {name: x for name, x in weights if 0 < gap(x, file.tensors[name]).max() <= tolerances.CLAMPED}


def deployment(sides: Mapping[SideName, Side], captures: Mapping[SideName, Capture], request: Request) -> Result:
    """The claims about each file as it is really run. The captures must be the sides' latest.

    It has the outputs' gaps too, where those of the captures are not what a user sees.
    """
    selection = Selection(request.options.ignore, request.options.only)
    result, real = Result(), dict[tuple[SideName, str], np.ndarray]()
    for name, capture in captures.items():
        if is_deployed(capture, sides[name]):
            found, outputs = verify_deployed(sides[name], name, capture, selection)
            result += found.diagnosed(diagnose(found))
            rounds = any(ROUNDED in claim.about for claim in found.claims)
            # Beside a capture, the inputs are the stored ones, and nothing could run on others.
            if request.options.trials and request.inputs.arrays() and verdict_of(found) == "match":
                result += _at_other_lengths(sides, name, capture, request, rounds=rounds)
            if outputs and (found.differs or rounds):
                returned = sides[name].with_file(methodcaller("returned", outputs), "running the script")
                real |= {(name, value): returned[path] for path, value in capture.outputs.items() if path in returned}
    gaps = []
    for pair in pair_outputs(*captures.values()) if real and len(captures) == len(SIDES) else ():
        if pair.a and pair.b:
            a = real.get(("a", pair.a), captures["a"].tensors[pair.a])
            b = real.get(("b", pair.b), captures["b"].tensors[pair.b])
            gaps.append(gap_between(output_name(pair.path), a, b, choices=True))
    return replace(result, output_gaps=tuple(gaps))


def _at_other_lengths(
    sides: Mapping[SideName, Side], name: SideName, capture: Capture, request: Request, *, rounds: bool
) -> Result:
    """Up to the first axis that has a fault."""
    other = next((side for key, side in sides.items() if key != name and side.replays), None)
    result = Result()
    for axis, ((position, index), *_) in capture.dynamic_axes.items():
        if (
            result.differs or not request.inputs.arrays()[position].shape[index]
        ):  # An empty cache has nothing to repeat.
            continue
        found = verify_axis(sides[name], name, capture, request.inputs, axis, other, rounds=rounds)
        found = found.diagnosed(diagnose(found))
        result += found.reworded(partial(of_trial, name=f"another length of {axis}"), notes_too=True)
    if OTHER_SHAPES not in request.options.allow:
        return result
    waived = Waived(f"--allow {OTHER_SHAPES}", Witness())
    return replace(result, claims=tuple(replace(x, status=waived) if x.differs else x for x in result.claims))


def with_deployment(result: Result, deployed: Result) -> Result:
    """Where a region shows the same overflow, the finding that has the verified fix comes first."""
    return deployed + (replace(result, output_gaps=(), layer_gaps=()) if deployed.output_gaps else result)


def _quantises(capture: Capture) -> bool:
    names = (label(call.place.op) for call in capture.calls)
    return any("quantize" in name or name == "matmulnbits" for name in names)


def _ceilings(file: Capture, model: Capture) -> dict[str, float]:
    """For each value of the file, the ceiling of an activation of the model whose result has that size."""
    by_size: dict[int, float] = {}
    for call in model.calls:
        if ceiling := _CEILINGS.get(label(call.place.op)):
            size = model.values[call.outputs[0]].size
            by_size[size] = min(ceiling, by_size.get(size, ceiling))
    return {name: by_size[value.size] for name, value in file.values.items() if value.size in by_size}


def _stands_for(name: str, weight: np.ndarray, side: OnnxSide) -> bool:
    return side.form.roundings[name].stands_for(weight)
