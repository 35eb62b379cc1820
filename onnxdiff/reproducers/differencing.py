"""A reproducer for one model's wrong gradient: it holds the backward pass against central differences in float64."""

from dataclasses import replace

import numpy as np

from onnxdiff.audit.audited import Audited
from onnxdiff.capture.records import Call
from onnxdiff.match.regions import Cone
from onnxdiff.reference.bounded import is_float
from onnxdiff.reference.sampling import typical_size
from onnxdiff.report.model import Finding
from onnxdiff.reproducers.body import Body
from onnxdiff.reproducers.experiment import Backward, Leaf, NoReproducer
from onnxdiff.reproducers.script import Draft, function
from onnxdiff.reproducers.staging import Stage, why_not
from onnxdiff.training import allowances
from onnxdiff.training.audit import gradient_carriers
from onnxdiff.training.trial import seeded

_ELEMENTS = 16
_SEED = 104729  # Not one that an input is drawn with: a normalisation has no gradient along its own input.
_DIFFERENCES = """\
slopes = []
for position in data["positions"]:
    step = np.zeros(data["{array}"].shape)
    step.flat[position] = {step:.1g}
    up, down = (forward({{**data, "{array}": data["{array}"] + each}}) for each in (step, -step))
    slopes.append(((up - down) * data["upstream"]).sum() / (2 * step.sum()))
return np.array(slopes)"""
_EVALUATION = """\
a, b = run_a().ravel()[data["positions"]], run_b()
tolerance = {share:.1g} * np.abs(b).max()  # Well above the rounding of either."""


def of_derivative(side: Audited, call: Call, finding: Finding) -> Draft:
    values, cone = side.capture.values, Cone(call.outputs[0], (call,), {})
    if reason := why_not(side, cone):
        raise NoReproducer(reason)
    carriers, stage = gradient_carriers(side.capture), Stage()
    upstream = Leaf(stage.store("upstream", seeded(_SEED, values[cone.output].shape)), values[cone.output].dtype)
    track = stage.track(side, cone, {}, "", {})
    operands = dict(zip(call.roles, call.inputs, strict=True))
    operand = operands.get((finding.kind or "").rpartition(" ")[2], call.inputs[0])
    flagged = {key: replace(leaf, takes_gradient=key in carriers) for key, leaf in track.leaves.items()}
    wide = {key: replace(leaf, dtype="float64") if is_float(leaf.dtype) else leaf for key, leaf in track.leaves.items()}
    name = track.leaves[operand].array
    array = stage.arrays[name]
    positions = np.sort(np.random.default_rng(0).permutation(array.size)[:_ELEMENTS])
    step = allowances.STEP * (float(array.std()) or typical_size(array) or 1.0)
    backward = replace(track, leaves=flagged, backward=Backward(None, upstream, operand))
    bodies = {
        "run_a()": Body(backward, stage.arrays).text(),
        "forward(data)": Body(replace(track, leaves=wide), stage.arrays).text(),
        "run_b()": _DIFFERENCES.format(array=name, step=step),
    }
    return Draft(
        (f"{track.name}'s gradient", "central differences in float64"),
        [track.framework],
        tuple(function(*each) for each in bodies.items()),
        {**stage.arrays, "positions": positions},
        None,
        _EVALUATION.format(share=max(allowances.STRAY, allowances.SCREEN * allowances.unit_of([array]))),
        f"Both sides give the gradient at {len(positions)} elements of {name}.",
        {"a": backward},
    )
