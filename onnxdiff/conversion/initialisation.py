"""`--init`: compare how each pair of weights was drawn, whatever the draws were.

The three tests hold for any distribution, so their chance of a false alarm is known: the largest gap between the two
empirical distributions, the same for the magnitudes, and the number of one side's magnitudes beyond all of the other's.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxdiff.core.arrays import is_float, real
from onnxdiff.core.claims import Observable
from onnxdiff.core.framework import Framework
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding
from onnxdiff.core.result import Result, observed
from onnxdiff.reference import tolerances

INITIAL = Observable("state", "the weights as they are initialised")
_MOST_SAMPLES = 100_000
_TESTS = 3
_FEWEST_FOR_A_SHAPE = 64
_TRUNCATED_DEVIATION = 0.8796  # of a standard normal distribution that is cut at two


@dataclass(frozen=True)
class Drawn:
    """A weight of A and its counterpart, each as `sample` gives it."""

    key: str
    a: np.ndarray
    b: np.ndarray
    places: tuple[Place, Place | None]


def sample(array: np.ndarray) -> np.ndarray:
    if array.size > _MOST_SAMPLES:
        array = array.flat[np.sort(np.random.default_rng(0).choice(array.size, _MOST_SAMPLES, replace=False))]
    return np.sort(real(array), axis=None) if is_float(array.dtype) else np.empty(0)


def judge_initialisation(weights: Iterable[Drawn], count: int, framework: Framework) -> Result:
    """`count` is the number of weights, which share the chance of a false alarm. The fix is for A's `framework`."""
    by_layer: dict[tuple[Place, Place | None], dict[str, tuple[str, str, str]]] = defaultdict(dict)
    for each in weights:
        if each.a.size and each.b.size and differ(each.a, each.b, tolerances.INITIALISATION / count):
            (own, _), (other, (name, numbers)) = _fitted(each.a), _fitted(each.b)
            initialiser = framework.initialisers.get(name, other).format(*(f"{x:.3g}" for x in numbers))
            by_layer[each.places][each.key] = own, other, initialiser
    return observed(INITIAL, (_finding(places, found) for places, found in by_layer.items()))


def differ(a: np.ndarray, b: np.ndarray, chance: float) -> bool:
    """Two sorted samples of one size. Equal distributions differ with less than this chance."""
    constant = [_is_constant(each) for each in (a, b)]
    if all(constant):
        return not np.isclose(a[0], b[0], rtol=tolerances.HALF_ROUNDING, atol=0)
    if any(constant):  # A lone number may be a draw that happens to be round, but not zero or one.
        return a.size > 1 or (a if constant[0] else b)[0] in (0, 1)
    magnitudes = np.sort(np.abs(a)), np.sort(np.abs(b))
    gap = max(_largest_gap(a, b), _largest_gap(*magnitudes))
    beyond = max(
        np.count_nonzero(x > y[-1] * (1 + tolerances.HALF_ROUNDING)) for x, y in (magnitudes, magnitudes[::-1])
    )
    return bool(2 * _TESTS * min(np.exp(-a.size * gap**2), 0.5**beyond) < chance)


def _largest_gap(a: np.ndarray, b: np.ndarray) -> float:
    both = np.concatenate([a, b])
    return float(np.abs(np.searchsorted(a, both, "right") - np.searchsorted(b, both, "right")).max() / a.size)


def _is_constant(values: np.ndarray) -> bool:
    is_round = np.float32(f"{values[0]:.2g}") == np.float32(values[0])
    return bool(values[0] == values[-1] and (values.size > 3 or is_round))


def _fitted(values: np.ndarray) -> tuple[str, tuple[str, tuple[float, ...]]]:
    """The usual distribution that fits best: in words, and as an initialiser's name and numbers."""
    from scipy import stats  # It takes half a second to import, and only a finding needs it.

    if values[0] == values[-1]:
        return f"the constant {values[0]:.3g}", ("constant", (values[0],))
    mean, deviation = values.mean(), values.std(ddof=1)
    centred = abs(mean) < 4 * deviation / np.sqrt(values.size)
    mean = 0.0 if centred else mean
    spread = f"a standard deviation of {deviation:.3g}" + ("" if centred else f" around {mean:.3g}")
    reach = np.abs(values - mean).max() * (1 + 1 / values.size)
    low, high, wide = mean - reach, mean + reach, max(deviation / _TRUNCATED_DEVIATION, reach / 2)
    fits: Mapping[str, tuple[str, tuple[float, ...], Any]] = {
        "uniform": (f"uniform from {low:.3g} to {high:.3g}", (low, high), stats.uniform(low, 2 * reach)),
        "normal": ("normal", (mean, deviation), stats.norm(mean, deviation)),
        "truncated": (
            "truncated normal",
            (mean, wide, mean - 2 * wide, mean + 2 * wide),
            stats.truncnorm(-2, 2, mean, wide),
        ),
    }
    likelihoods = {name: fit[2].logpdf(values).sum() for name, fit in fits.items()}
    likelihoods["truncated"] -= 3  # It lies between the other two, and so fits a small sample of either by chance.
    name = max(likelihoods, key=likelihoods.__getitem__)
    words, numbers, _ = fits[name]
    return f"{words if values.size >= _FEWEST_FOR_A_SHAPE else 'random'}, with {spread}", (name, numbers)


def _finding(places: tuple[Place, Place | None], found: Mapping[str, tuple[str, str, str]]) -> Finding:
    def sentences() -> Iterator[str]:
        for key, (own, other, _) in found.items():
            yield f"In a, {key} starts as {own}; in b, as {other}."

    fix = ", and ".join(f"{key} with {initialiser}" for key, (*_, initialiser) in found.items())
    shapes = [text.split()[:1] for own, other, _ in found.values() for text in (own, other)]
    return Finding(
        "weights",
        " ".join(["The two layers are initialised differently.", *sentences()]),
        *places,
        fix=f"Initialise {fix}.",
        kind=f"initialised {places[0].op} {shapes}",
    )
