"""How to evaluate each ONNX operator in float64, with a bound. An operator without a rule gets an estimate."""

from onnxdiff.reference.rules import (
    discrete,
    elementwise,
    interpolation,
    movement,
    normalisation,
    products,
    recurrent,
    reductions,
    resize,
    signals,
    softmax,
)
from onnxdiff.reference.rules.step import Rule

RULES: dict[str, Rule] = {
    op: rule
    for family in (
        discrete,
        elementwise,
        interpolation,
        movement,
        normalisation,
        products,
        recurrent,
        reductions,
        resize,
        signals,
        softmax,
    )
    for op, rule in family.RULES.items()
}
