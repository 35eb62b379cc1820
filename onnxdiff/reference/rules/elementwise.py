"""Continuous functions of single elements."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import scipy

from onnxdiff.core.arrays import gap, is_float
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.arithmetic import Arithmetic, Function, monotone, scaled
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.rules.step import Rule, Step

_ONE = Bounded(np.array(1.0))


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(0.0, x)


def _library(function: Function, inner: float = 0.0, domain: tuple[float, float] = (-np.inf, np.inf)) -> Rule:
    return lambda step: step.arithmetic.smooth(function, step.x, inner, domain)


def _exponential(step: Step) -> Bounded:
    # A kernel may clamp its argument, and then never quite reaches zero.
    y = step.arithmetic.smooth(np.exp, step.x)
    return Bounded(y.value, y.radius + step.arithmetic.native * 2 * formats.underflow(step.arithmetic.dtype))


def _shrink(step: Step) -> Bounded:
    limit, bias = step.attributes.get("lambd", 0.5), step.number("bias", 0.0)
    kept = monotone(lambda v: np.where(np.abs(v) <= limit, 0.0, v), step.x)
    sign = monotone(np.sign, kept)
    y = step.arithmetic.subtract(kept, step.arithmetic.multiply(Bounded(sign.value), bias))
    return Bounded(y.value, y.radius + sign.radius * np.abs(bias.value))


def _wave(function: Function) -> Rule:
    def rule(step: Step) -> Bounded:
        # The two ends of an interval say nothing about a peak between them.
        y, reach = step.arithmetic.smooth(function, step.x), step.arithmetic.reach(step.x)
        return Bounded(y.value, np.where(reach > tolerances.STRAIGHT, np.maximum(y.radius, reach), y.radius))

    return rule


def _integer_division(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b


def on_integers(function: Function, *operands: Bounded) -> Bounded:
    """Integer arithmetic is exact, and wholly unknown where an operand is uncertain."""
    value = np.asarray(function(*(x.value for x in operands)))
    if all(x.error is None for x in operands):
        return Bounded(value)
    uncertain = reduce(np.logical_or, (x.radius > 0 for x in operands))
    return Bounded(value, np.where(uncertain, np.inf, 0.0))


def _binary(floats: Callable[[Arithmetic, Bounded, Bounded], Bounded], integers: Function) -> Rule:
    def rule(step: Step) -> Bounded:
        if is_float(step.x.value.dtype):
            return reduce(lambda a, b: floats(step.arithmetic, a, b), step.operands)
        return on_integers(integers, *step.operands)

    return rule


def _power(arithmetic: Arithmetic, base: Bounded, exponent: Bounded) -> Bounded:
    y = arithmetic.smooth(lambda x: np.power(x, exponent.value), base)
    # A general power is exp(exponent·log(base)), whose product is rounded.
    slack = exponent.radius + arithmetic.native * arithmetic.sum_unit * np.abs(exponent.value)
    logarithm = np.abs(np.log(np.where(base.value == 0, 1.0, np.abs(base.value))))
    return arithmetic.result(y.value, scaled(np.expm1(slack * logarithm), y.value), y.radius)


def _leaky(arithmetic: Arithmetic, x: Bounded, slope: Bounded) -> Bounded:
    below = arithmetic.multiply(monotone(lambda v: np.minimum(v, 0.0), x), slope)
    above = monotone(lambda v: np.maximum(v, 0.0), x)
    return Bounded(below.value + above.value, below.radius + above.radius)


def _elu(arithmetic: Arithmetic, x: Bounded, alpha: Bounded) -> Bounded:
    curved = arithmetic.smooth(
        lambda v: np.maximum(v, 0.0) + np.expm1(np.minimum(v, 0.0)), x, inner=1.0 * (x.value <= 0)
    )
    return _leaky(arithmetic, curved, alpha)


def _selu(step: Step) -> Bounded:
    curved = _elu(step.arithmetic, step.x, step.number("alpha", 1.6732632423543772))
    return step.arithmetic.multiply(curved, step.number("gamma", 1.0507009873554805))


def _celu(step: Step) -> Bounded:
    arithmetic, alpha = step.arithmetic, step.number("alpha", 1.0)
    return arithmetic.multiply(_elu(arithmetic, arithmetic.divide(step.x, alpha), _ONE), alpha)


def _ramp(arithmetic: Arithmetic, x: Bounded, slope: Bounded, offset: Bounded) -> Bounded:
    line = arithmetic.add(arithmetic.multiply(x, slope), offset)
    ramp = monotone(lambda v: np.clip(v, 0.0, 1.0), line)
    return arithmetic.result(ramp.value, arithmetic.units(tolerances.ARITHMETIC) * ramp.value, ramp.radius)


def _hard_swish(step: Step) -> Bounded:
    gate = _ramp(step.arithmetic, step.x, step.number("alpha", 1 / 6), step.number("beta", 0.5))
    return step.arithmetic.multiply(step.x, gate)


def _gated(step: Step, gate: Function) -> Bounded:
    return step.arithmetic.multiply(step.x, step.arithmetic.smooth(gate, step.x, inner=1.0))


def _gelu(step: Step) -> Bounded:
    if step.attributes.get("approximate") == "tanh":
        return _gated(step, lambda v: scipy.special.expit(np.sqrt(8 / np.pi) * (v + 0.044715 * v * v * v)))
    return _gated(step, scipy.special.ndtr)


def _clip(step: Step) -> Bounded:
    y = step.x
    for limit, choose in ((step.optional(1), np.maximum), (step.optional(2), np.minimum)):
        if limit is not None:
            y = monotone(choose, y, limit)
    return y


def _modulo(step: Step) -> Bounded:
    function = np.fmod if step.attributes.get("fmod") else np.mod
    a, b = step.operands
    if not is_float(a.value.dtype):
        return on_integers(function, a, b)
    value = function(a.value, b.value)
    incoming = a.radius + scaled(b.error, np.trunc(a.value / b.value))
    wraps = (incoming > 0) & (np.minimum(np.abs(value), gap(np.abs(value), np.abs(b.value))) <= incoming)
    own = step.arithmetic.units(tolerances.ARITHMETIC) * (np.abs(a.value) + np.abs(value))
    return step.arithmetic.result(value, own, incoming + wraps * np.abs(b.value))


RULES: dict[str, Rule] = {
    "Add": _binary(Arithmetic.add, np.add),
    "Sum": _binary(Arithmetic.add, np.add),
    "Sub": _binary(Arithmetic.subtract, np.subtract),
    "Mul": _binary(Arithmetic.multiply, np.multiply),
    "Div": _binary(Arithmetic.divide, _integer_division),
    "Pow": _binary(_power, lambda a, b: np.power(a, b).astype(a.dtype)),
    "Mod": _modulo,
    "Reciprocal": lambda step: step.arithmetic.divide(_ONE, step.x),
    "Neg": lambda step: Bounded(-step.x.value, step.x.error),
    "Abs": lambda step: Bounded(np.abs(step.x.value), step.x.error),
    "Relu": lambda step: monotone(lambda v: np.maximum(v, 0), step.x),
    "Max": lambda step: monotone(lambda *values: reduce(np.maximum, values), *step.operands),
    "Min": lambda step: monotone(lambda *values: reduce(np.minimum, values), *step.operands),
    "Clip": _clip,
    "Sqrt": _library(np.sqrt, domain=(0, np.inf)),
    "Exp": _exponential,
    "Log": _library(np.log, domain=(0, np.inf)),
    # SciPy loads a subpackage at its first use, which takes half a second.
    "Erf": _library(lambda x: scipy.special.erf(x), inner=1),
    "Sin": _wave(np.sin),
    "Cos": _wave(np.cos),
    "Tan": _wave(np.tan),
    "Asin": _library(np.arcsin, domain=(-1, 1)),
    "Acos": _library(np.arccos, domain=(-1, 1)),
    "Atan": _library(np.arctan),
    "Sinh": _library(np.sinh),
    "Cosh": _library(np.cosh),
    "Tanh": _library(np.tanh),
    "Asinh": _library(np.arcsinh),
    "Acosh": _library(np.arccosh, domain=(1, np.inf)),
    "Atanh": _library(np.arctanh, domain=(-1, 1)),
    "Sigmoid": _library(lambda x: scipy.special.expit(x), inner=1),
    "Softplus": _library(_softplus, inner=1),
    "Softsign": _library(lambda v: v / (1 + np.abs(v))),
    "LeakyRelu": lambda step: _leaky(step.arithmetic, step.x, step.number("alpha", 0.01)),
    "PRelu": lambda step: _leaky(step.arithmetic, *step.operands),
    "Elu": lambda step: _elu(step.arithmetic, step.x, step.number("alpha", 1.0)),
    "Selu": _selu,
    "Shrink": _shrink,
    "Celu": _celu,
    "HardSigmoid": lambda step: _ramp(step.arithmetic, step.x, step.number("alpha", 0.2), step.number("beta", 0.5)),
    "HardSwish": _hard_swish,
    "Mish": lambda step: _gated(step, lambda v: np.tanh(_softplus(v))),
    "Gelu": _gelu,
}
