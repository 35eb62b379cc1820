"""A reproducer for optimizers: both take the real gradients of a few elements of one real weight."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxdiff.core.framework import Syntax
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.recording.trainer import StepOutput, Trajectory
from onnxdiff.reference import formats, tolerances
from onnxdiff.reproducers.expressions import keywords
from onnxdiff.reproducers.literals import Code, identifier, invocation, literal
from onnxdiff.reproducers.measuring import Measurement
from onnxdiff.reproducers.scene import NoReproducer, syntax_of
from onnxdiff.reproducers.script import Draft, function
from onnxdiff.sides.side import Side
from onnxdiff.verify.gradients.comparison import as_in_a
from onnxdiff.verify.gradients.whole_pass import paired_upstream
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.updates.following import Updates

_ELEMENTS = 4


def of_steps(models: ModelPair, sides: Mapping[SideName, Side], count: int) -> Draft:
    """It takes the steps up to the first one that differs."""
    syntaxes = [syntax_of(models.sides[side].framework) for side in SIDES]
    upstream = paired_upstream(models)
    with tempfile.TemporaryDirectory(prefix="onnxdiff-", ignore_cleanup_errors=True) as folder:
        b = sides["b"].train(count, upstream["b"], {})
        updates = Updates(models, sides, b, Path(folder))
        if not (misses := updates.misses(updates.plain)):
            raise NoReproducer("the optimizers agree in a second run")
        miss, trajectories = min(misses, key=lambda each: (each.step, -each.relative)), (updates.plain, b)
        partner = next(pair.b.piece.parameter for pair in models.weights if pair.a.piece.parameter == miss.name)
        taken = [
            [_for_parameter(step, name) for step in trajectory.steps[: miss.step + 1]]
            for trajectory, name in zip(trajectories, (miss.name, partner), strict=True)
        ]
        weights = (updates.weights[0], taken[0][-1].weights, updates.weights[miss.step + 1])
        start, *ends = (np.array(each[miss.name]).ravel() for each in weights)
        tolerance = _tolerance(start, ends[1], taken[1])
        chosen = np.argsort(-np.abs(ends[0] - ends[1]) / np.fmax(tolerance, 1e-300))[:_ELEMENTS]
        gradients = [as_in_a(models, step.gradients) for step in taken[1]]
        rows = np.array([each[miss.name].ravel()[chosen] for each in gradients])
        clipping = "".join(str(trajectory.steps[0].settings.get("clipping")) for trajectory in trajectories)
        weight, remark = start[chosen], f"Both sides give how far {len(chosen)} elements of {miss.name} move."
        if "Norm" in clipping:
            pools = [each.values() if "Global" in clipping else [each[miss.name]] for each in gradients]
            squares = [sum(np.square(array, dtype=float).sum() for array in pool) for pool in pools]
            rest = np.sqrt(np.fmax(squares - np.square(rows, dtype=float).sum(1), 0))
            weight, rows = np.pad(weight, (0, 1)), np.column_stack([rows, rest.astype(rows.dtype)])
            remark += " A last one holds the norm of all other gradients, for clipping."
    bodies = map(_body, syntaxes, trajectories, taken, [weight.dtype.name] * 2, [len(chosen) < len(weight)] * 2)
    own, other = (end[chosen] - start[chosen] for end in ends)
    return Draft(
        (trajectories[0].optimizer.op, trajectories[1].optimizer.op),
        [models.sides[side].framework.name for side in SIDES],
        tuple(function(f"run_{side}()", body) for side, body in zip(SIDES, bodies, strict=True)),
        {"weight": weight, "gradients": rows},
        Measurement(own, other, other.shape, tolerance[chosen]),
        remark=remark,
    )


def _for_parameter(step: StepOutput, name: str) -> StepOutput:
    """With the settings of that parameter's group."""
    settings = {
        key: replace(each, value=each.by_parameter.get(name, each.value)) for key, each in step.settings.items()
    }
    return replace(step, settings=settings)


def _tolerance(start: np.ndarray, end: np.ndarray, steps: Sequence[StepOutput]) -> np.ndarray:
    """The judge's allowance for one step, for each of these steps."""
    unit, settings = formats.unit_of([start]), steps[0].settings
    decay = max((s.value for key in ("beta1", "beta2", "decay") if (s := settings.get(key)) and s.value < 1), default=0)
    relative = (tolerances.UPDATE + tolerances.BIAS_CORRECTION / (1 - decay)) * unit
    start, end = start.astype(float), end.astype(float)
    return len(steps) * (relative * np.abs(end - start) + tolerances.WEIGHT * unit * np.abs(start))


def _body(syntax: Syntax, trajectory: Trajectory, steps: Sequence[StepOutput], dtype: str, padded: bool) -> str:
    rates = [step.settings["learning_rate"].value for step in steps]
    named: dict[str, Any] = {}
    for meaning, setting in steps[0].settings.items():
        if meaning == "clipping":
            named["grad_clip"] = _clipping(syntax, setting.name)
        elif setting.name.startswith("betas["):
            named["betas"] = [*named.get("betas", ()), setting.value]
        else:
            named[setting.name] = setting.value
    kind = ".".join(map(identifier, trajectory.optimizer.op.split(".")))
    if len(set(rates)) > 1:
        loop = [f'for gradient, rate in zip(data["gradients"], {literal(rates)}):', f"    {syntax.set_rate}"]
    else:
        loop = ['for gradient in data["gradients"]:']
    moved = f'{syntax.array.format("weight")} - data["weight"]'
    lines = [
        *([syntax.device.format('"cpu"')] if syntax.always_names_device else []),
        syntax.parameter.format('data["weight"]', dtype=literal(dtype)),
        f"optimizer = {invocation(kind, [syntax.parameters, *keywords(named)])}",
        *loop,
        f"    weight.grad = {syntax.tensor.format('gradient')}",
        "    optimizer.step()",
        f"return ({moved})[:-1]" if padded else f"return {moved}",
    ]
    return "\n".join(lines)


def _clipping(syntax: Syntax, description: str) -> Code:
    if not (syntax.clipping and (found := re.fullmatch(syntax.clipping[0], description))):
        raise NoReproducer("an optimizer clips or changes its gradients by the model's own code")
    return Code(syntax.clipping[1].format(*found.groups()))
