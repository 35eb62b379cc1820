"""Convolutions and matrix products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.reference import formats, tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.rules import windows
from onnxdiff.reference.rules.step import NoRule, Rule, Step
from onnxdiff.reference.sampling import is_flat

_CHUNK = 1 << 22


@dataclass(frozen=True)
class Product:
    """A function that is linear in each of two operands."""

    apply: Callable[[np.ndarray, np.ndarray], np.ndarray]
    terms: int
    """How many products make one element of the result."""
    summed: tuple[Sequence[int] | None, Sequence[int] | None] = (None, None)
    """The axes of each operand that are summed over, where known."""
    mixed: tuple[int, ...] = ()
    """The axes of the result along which a Winograd or FFT kernel spreads its errors."""


def _finite(array: np.ndarray) -> np.ndarray:
    finite = np.isfinite(array)
    return array if finite.all() else np.where(finite, array, 0)


def _root_sum_squares(apply: Callable[..., np.ndarray], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sqrt(apply(np.square(a), np.square(b)))


def _carried(apply: Callable[..., np.ndarray], x: Bounded, other: np.ndarray) -> np.ndarray | float:
    """What x's error does to the result: as independent errors, as a common offset, or as a common factor."""
    if x.error is None or not x.error.any():
        return 0.0
    error, other = _finite(x.error), _finite(other)
    common = np.maximum(np.abs(apply(error, other)), np.abs(apply(np.copysign(error, x.value), other)))
    carried = np.maximum(tolerances.INDEPENDENT * _root_sum_squares(apply, error, other), common)
    if error is x.error:
        return carried
    return np.where(apply(1.0 * np.isinf(x.error), np.abs(other)) > 0, np.inf, carried)


def _accumulation(step: Step, product: Product, a: np.ndarray, b: np.ndarray, y: np.ndarray) -> np.ndarray:
    arithmetic, n = step.arithmetic, product.terms
    narrow = arithmetic.accumulator
    size = product.apply(*(_finite(np.abs(x).astype(narrow)) for x in (a, b))).astype(np.float64)
    if not np.isfinite(size).all():
        size = product.apply(np.abs(_finite(a)), np.abs(_finite(b)))
    if product.mixed and size.size:
        size = np.maximum(size, size.mean(product.mixed, keepdims=True))
    closeness = n * arithmetic.sum_unit
    flat = is_flat(b, closeness, product.summed[1]) and is_flat(a, closeness, product.summed[0])
    relative = (tolerances.DOT + flat * tolerances.DRIFT * n) * arithmetic.sum_unit
    # A 16-bit kernel may store partial sums, each of about this size.
    relative += (arithmetic.units(0) / np.sqrt(max(n, 1))) * tolerances.HALF_RESULT
    walk = arithmetic.units(tolerances.RANDOM_WALK * np.sqrt(n))
    return relative * size + walk * np.abs(y) + n * formats.underflow(narrow) * (y != 0)


def _multiply(step: Step, product: Product, a: Bounded, b: Bounded) -> Bounded:
    if not is_float(a.value.dtype):
        raise NoRule
    a, b, arithmetic = step.factor(a.widened()), step.factor(b.widened()), step.arithmetic
    y = np.asarray(product.apply(a.value, b.value))
    if arithmetic.native:
        own = _accumulation(step, product, a.value, b.value, y)
    else:
        spread = _root_sum_squares(product.apply, _finite(a.value), _finite(b.value))
        own = arithmetic.units(tolerances.DEFINITION) * (
            tolerances.FOLDED_WEIGHT / tolerances.DEFINITION * spread + np.abs(y)
        )
    incoming = _carried(product.apply, a, b.value) + _carried(lambda e, x: product.apply(x, e), b, a.value)
    if a.error is not None and b.error is not None:
        incoming = incoming + _root_sum_squares(product.apply, _finite(a.error), _finite(b.error))
    return arithmetic.result(y, own, incoming)


def matrix_product(step: Step, a: Bounded, b: Bounded) -> Bounded:
    product = Product(np.matmul, a.shape[-1], ([-1], [-min(2, b.value.ndim)]))
    if b.value.size <= _CHUNK or b.value.ndim != 2:
        return _multiply(step, product, a, b)
    width, a = max(_CHUNK // b.shape[0], 1), a.widened()
    chunks = [slice(start, start + width) for start in range(0, b.shape[1], width)]
    parts = [
        _multiply(step, product, a, Bounded(b.value[:, c], None if b.error is None else b.error[:, c])) for c in chunks
    ]
    return Bounded(np.concatenate([p.value for p in parts], -1), np.concatenate([p.radius for p in parts], -1))


def with_bias(step: Step, terms: int, y: Bounded, bias: Bounded) -> Bounded:
    y = step.arithmetic.add(y, bias)
    if not step.arithmetic.native:
        return y
    # A kernel that starts from the bias rounds each term against it, and loses small ones whole.
    walk = tolerances.RANDOM_WALK * np.sqrt(3 * terms) * step.arithmetic.sum_unit
    return step.arithmetic.result(y.value, walk * np.abs(bias.value), y.radius)


def _gemm(step: Step) -> Bounded:
    a, b = (
        x.rearranged(np.transpose) if step.attributes.get(flag) else x
        for x, flag in zip(step.operands, ("transA", "transB"), strict=False)
    )
    y, bias = matrix_product(step, a, b), step.optional(2)
    if step.attributes.get("alpha", 1) != 1:
        y = step.arithmetic.multiply(y, step.number("alpha", 1))
    if bias is None or step.attributes.get("beta", 1) == 0:
        return y
    if step.attributes.get("beta", 1) != 1:
        bias = step.arithmetic.multiply(bias.widened(), step.number("beta", 1))
    return with_bias(step, a.shape[-1], y, bias.widened())


def _convolution(step: Step) -> Bounded:
    x, w, given = step.x, step.operands[1], step.attributes
    kernel, groups = w.shape[2:], given.get("group", 1)
    window = windows.window_of(given, kernel, x.shape[2:])
    if step.op == "Conv":
        apply, terms = partial(windows.convolve, window=window, groups=groups), prod(w.shape[1:])
    elif "output_shape" in given or given.get("auto_pad", "").startswith("SAME"):
        raise NoRule
    else:
        extra = given.get("output_padding") or [0] * len(kernel)
        apply = partial(windows.convolve_transposed, window=window, groups=groups, extra=extra)
        terms = w.shape[0] // groups * prod(kernel)
    product = Product(apply, terms, mixed=tuple(range(2, x.value.ndim)) if prod(kernel) > 1 else ())
    y, bias = _multiply(step, product, x, w), step.optional(2)
    if bias is None:
        return y
    return with_bias(step, terms, y, bias.rearranged(lambda array: array.reshape(-1, *[1] * len(kernel))))


def _einsum(step: Step) -> Bounded:
    equation = step.attributes["equation"].replace(" ", "")
    sources, arrow, target = equation.partition("->")
    if len(step.operands) != 2:
        raise NoRule
    sizes: dict[str, int] = {}
    for labels, x in zip(sources.split(","), step.operands, strict=True):
        before, _, after = labels.partition("...")
        sizes |= dict(zip(before, x.shape, strict=False)) | dict(zip(after[::-1], x.shape[::-1], strict=False))
    terms = prod(n for label, n in sizes.items() if (label not in target if arrow else sources.count(label) > 1))
    return _multiply(step, Product(partial(np.einsum, equation, optimize=True), terms), *step.operands)


RULES: dict[str, Rule] = {
    "MatMul": lambda step: matrix_product(step, *step.operands),
    "Gemm": _gemm,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "Einsum": _einsum,
}
