"""A reproducer for one model's wrong gradient: it holds the backward pass against central differences in float64."""

import numpy as np

from onnxdiff.evaluation.gradient_audit import differentiable_results
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.sampling import typical_size
from onnxdiff.reproducers.body import Body
from onnxdiff.reproducers.one_call import CallScript
from onnxdiff.reproducers.script import Draft, function
from onnxdiff.verify.single.backward import GradientAuditFails

_ELEMENTS = 16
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


def of_derivative(witness: GradientAuditFails) -> Draft:
    side, call = witness.side, witness.call
    script = CallScript(side, call, differentiable_results(side.capture, call)[0])
    builder, scripted = script.builder, script.plain
    operand = dict(zip(call.roles, call.inputs, strict=True)).get(witness.audit.operand, call.inputs[0])
    name = scripted.leaves[operand].array
    array = builder.arrays[name]
    positions = np.sort(np.random.default_rng(0).permutation(array.size)[:_ELEMENTS])
    step = tolerances.STEP * (float(array.std()) or typical_size(array) or 1.0)
    backward = script.with_gradient(script.on_views(witness.traits), witness.trained, operand)
    bodies = {
        "run_a()": Body(backward, builder.arrays).text(),
        "forward(data)": Body(script.in_float64(), builder.arrays).text(),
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
