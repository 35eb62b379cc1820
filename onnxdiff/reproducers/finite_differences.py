"""A reproducer for one model's wrong gradient: it holds the backward pass against central differences in float64."""

from dataclasses import replace

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Call
from onnxdiff.core.draws import seeded
from onnxdiff.core.regions import Subgraph
from onnxdiff.core.report import Finding
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.evaluation.gradient_audit import audit_gradient, gradient_carriers
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.sampling import typical_size
from onnxdiff.reproducers.body import Body
from onnxdiff.reproducers.forward import SceneBuilder, why_not
from onnxdiff.reproducers.scene import Backward, Leaf, NoReproducer
from onnxdiff.reproducers.script import Draft, function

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


def of_derivative(side: Evaluator, call: Call, finding: Finding) -> Draft:
    values, subgraph = side.capture.values, Subgraph(call.outputs[0], (call,), {})
    if reason := why_not(side, subgraph):
        raise NoReproducer(reason)
    carriers, builder = gradient_carriers(side.capture), SceneBuilder()
    upstream = Leaf(
        builder.store("upstream", seeded(_SEED, values[subgraph.output].shape)), values[subgraph.output].dtype
    )
    scripted = builder.scripted(side, subgraph, {}, "", {})
    operands = dict(zip(call.roles, call.inputs, strict=True))
    operand = operands.get(audit_gradient(side, call, carriers).operand, call.inputs[0])
    flagged = {key: replace(leaf, takes_gradient=key in carriers) for key, leaf in scripted.leaves.items()}
    wide = {
        key: replace(leaf, dtype="float64") if is_float(leaf.dtype) else leaf for key, leaf in scripted.leaves.items()
    }
    name = scripted.leaves[operand].array
    array = builder.arrays[name]
    positions = np.sort(np.random.default_rng(0).permutation(array.size)[:_ELEMENTS])
    step = tolerances.STEP * (float(array.std()) or typical_size(array) or 1.0)
    backward = replace(scripted, leaves=flagged, backward=Backward(upstream, operand))
    bodies = {
        "run_a()": Body(backward, builder.arrays).text(),
        "forward(data)": Body(replace(scripted, leaves=wide), builder.arrays).text(),
        "run_b()": _DIFFERENCES.format(array=name, step=step),
    }
    return Draft(
        (f"{scripted.name}'s gradient", "central differences in float64"),
        [scripted.framework],
        tuple(function(*each) for each in bodies.items()),
        {**builder.arrays, "positions": positions},
        None,
        _EVALUATION.format(share=max(tolerances.UNRECORDED, tolerances.GRADIENT_SCREEN * formats.unit_of([array]))),
        f"Both sides give the gradient at {len(positions)} elements of {name}.",
        {"a": backward},
    )
