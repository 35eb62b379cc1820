"""Work out how a weight differs from its partner: transposed, rounded, never loaded and so on."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import ml_dtypes
import numpy as np

from onnxdiff.core.arrays import same_values
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.text import sentence
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.diagnose.tables import describe_tables
from onnxdiff.match.transfer import both_pieces
from onnxdiff.match.weights import WeightPair, fingerprint, fingerprint_of
from onnxdiff.reference.tolerances import LAST_BITS
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.weights import is_uncorrelated, sample_of

_MOST_DESCRIBED = 4
_FEW = 0.25


@dataclass(frozen=True)
class Change:
    kind: str
    message: str
    fix: str
    side: SideName | None = None


class WeightChanges:
    def __init__(self, models: ModelPair) -> None:
        self._models = models

    def of(self, pair: WeightPair) -> Change:
        a, b = self._values(pair)
        name, other = self._name(pair, "a"), self._name(pair, "b")
        tests: tuple[Callable[[np.ndarray, np.ndarray, str, str], Change | None], ...] = (
            _unloaded,
            _rearranged,
            _rounded,
            _last_bits,
            _few_elements,
            lambda *_: self._misplaced(pair, a, name, other),
            _transformed,
        )
        for test in tests:
            if change := test(a, b, name, other):
                return change
        names = pair.a.piece.parameter, pair.b.piece.parameter
        if any(x in side.capture.unsaved for x, side in zip(names, self._models.sides.values(), strict=True)):
            remark, fix = describe_tables(self._models, *names)
            return Change("table", f"The constructors fill {name} and {other} with other values.{remark}", fix)
        if is_uncorrelated(a, b):
            message = f"{name} has nothing in common with {other}: it was most likely never loaded."
            return Change(
                "unrelated", message, "Load the one into the other. If their names differ, map them in the conversion."
            )
        gap = np.abs(a.astype(np.float64) - b).max()
        message = f"{name} is close to {other} but not equal: it differs by up to {gap:.3g}."
        return Change("close", message, "Check that both come from the same checkpoint.")

    def _values(self, pair: WeightPair) -> tuple[np.ndarray, np.ndarray]:
        return both_pieces(pair, self._models.sides["a"].capture, self._models.sides["b"].capture)

    def _name(self, pair: WeightPair, side: SideName) -> str:
        piece = pair[side].piece
        whole = piece.size == self._models.graphs[side].size(piece.parameter)
        return f"{'' if whole else 'a part of '}{self._models.name(side)}'s {piece.parameter}"

    @cached_property
    def _by_values(self) -> dict[Hashable, list[WeightPair]]:
        found = defaultdict(list)
        for pair in self._models.weights:
            found[fingerprint_of(pair.b, self._models.sides["b"].capture)].append(pair)
        return found

    def _misplaced(self, pair: WeightPair, a: np.ndarray, name: str, other: str) -> Change | None:
        values = fingerprint(a)
        source = next((found for found in self._by_values.get(values, ()) if found is not pair), None)
        packed = [side for side in SIDES if not pair[side].piece.is_whole]
        if values is not None and source is not None:
            if not any(pair[s].piece.parameter == source[s].piece.parameter for s in packed):
                message = f"{name} holds {self._name(source, 'b')}, not {other}: it was swapped with another."
                return Change("swapped", message, "Correct the mapping of names in the conversion.")
        elif not (
            packed and np.isin(sample_of(a)[:64], self._models.sides["b"].capture.tensors[pair.b.piece.parameter]).all()
        ):
            return None
        message = f"{name} holds other rows of the packed weight than {other}: it was split in the wrong order."
        return Change("split", message, "Cut the packed weight in the order in which its result is cut.")


def _unloaded(a: np.ndarray, b: np.ndarray, name: str, other: str) -> Change | None:
    sides: tuple[tuple[SideName, np.ndarray, str], ...] = (("a", a, name), ("b", b, other))
    for side, values, called in sides:
        if values.min() == values.max() and values.flat[0] in (0, 1):
            message = f"{called} is still all {float(values.flat[0]):g}, its initial value: it was never loaded."
            return Change("unloaded", message, "Load it under this name; a key that does not match is skipped.", side)
    return None


def _rearranged(a: np.ndarray, b: np.ndarray, name: str, other: str) -> Change | None:
    if fingerprint(a) != fingerprint(b) or a.dtype != b.dtype:
        return None
    for kind, candidate, what, fix in _arrangements(b):
        if candidate.shape == a.shape and same_values(a, candidate):
            return Change(kind, f"{name} is {other} {what}.", fix)
    if order := _block_order(a, b):
        message = (
            f"{name} has the {len(order)} blocks of {other} in the order {order}: it was split in the wrong order."
        )
        return Change("split", message, "Reorder the blocks (gates, or q, k and v) in the conversion.")
    message = f"{name} has the values of {other} in another order."
    return Change("reordered", message, "Check how the conversion reshapes, splits and transposes it.")


def _arrangements(b: np.ndarray) -> Iterator[tuple[str, np.ndarray, str, str]]:
    fix = "Transpose it in the conversion, or stop doing so: Paddle stores a Linear as [in, out], torch as [out, in]."
    if b.ndim == 2:
        yield "transposed", b.T, "transposed", fix
        for reshaped in (b.reshape(b.shape[::-1]).T, b.T.reshape(b.shape)):
            yield "transposed", reshaped, "reshaped where it had to be transposed", fix
    for axes in combinations(range(b.ndim), 2):
        yield "transposed", b.swapaxes(*axes), f"transposed in axes {axes}", "Swap these axes in the conversion."
    for count in range(1, b.ndim + 1):
        for flipped in combinations(range(b.ndim), count):
            yield (
                "flipped",
                np.flip(b, flipped),
                f"flipped along axes {list(flipped)}",
                "Flip it back in the conversion.",
            )


def _block_order(a: np.ndarray, b: np.ndarray) -> list[int] | None:
    for count in (2, 3, 4):
        if a.ndim and len(a) % count == 0:
            blocks = np.split(b, count)
            order = [i for own in np.split(a, count) for i, block in enumerate(blocks) if same_values(own, block)]
            if sorted(order) == list(range(count)):
                return order
    return None


def _rounded(a: np.ndarray, b: np.ndarray, name: str, other: str) -> Change | None:
    sides: tuple[tuple[SideName, np.ndarray, np.ndarray, str], ...] = (("a", a, b, name), ("b", b, a, other))
    for dtype in (np.float16, ml_dtypes.bfloat16):
        for side, rounded, full, called in sides:
            with np.errstate(all="ignore"):
                if same_values(
                    sample_of(rounded), sample_of(full).astype(dtype).astype(rounded.dtype)
                ) and not same_values(sample_of(rounded), sample_of(full)):
                    message = f"{called} was rounded through {np.dtype(dtype).name}."
                    return Change("rounded", message, "Convert from the full-precision checkpoint.", side)
    return None


def _last_bits(a: np.ndarray, b: np.ndarray, name: str, other: str) -> Change | None:
    x, y = (each if each.itemsize >= 4 else each.astype(np.float32) for each in (a, b))
    # An element near zero, as in a table of sines, carries the rounding of the ordinary ones.
    floor = LAST_BITS * np.fmin(np.median(np.abs(sample_of(y))), 1)
    if a.dtype.kind in "biu" or not np.allclose(x, y, rtol=LAST_BITS, atol=floor, equal_nan=True):
        return None
    gap = np.abs(x[x != y] - y[x != y])
    message = f"{name} differs from {other} only in the last digits, by up to {np.nanmax(gap, initial=0):.3g}."
    fix = "That is rounding, as when each side computes it. For equal bits, copy it from the other side unchanged."
    return Change("last bits", message, fix)


def _few_elements(a: np.ndarray, b: np.ndarray, name: str, other: str) -> Change | None:
    unequal = a != b
    count = int(unequal.sum())
    if count > max(1, _FEW * a.size):
        return None
    gaps = np.abs(a[unequal].astype(np.float64) - b[unequal])
    worst = int(np.argmax(gaps))
    where = np.argwhere(unequal)[worst].tolist()
    verb = "differs" if count == 1 else "differ"
    message = f"{count} of {a.size} elements of {name} {verb} from {other}, most at {where}, by {gaps[worst]:.3g}."
    return Change("elements", message, "Copy it again, and look for code that writes to it after loading.")


def _transformed(a: np.ndarray, b: np.ndarray, name: str, other: str) -> Change | None:
    x, y = sample_of(b).astype(np.float64), sample_of(a).astype(np.float64)
    with np.errstate(all="ignore"):
        factor, offset = (x @ y) / (x @ x), (y - x).mean()
        forms = {
            "": x,  # beside a huge element, any difference fits "times 1"
            f"times {factor:.7g}": factor * x,
            f"plus {offset:.6g}": x + offset,
            "squared": x * x,
            "under a square root": np.sqrt(x),
        }
        what = next((what for what, form in forms.items() if np.abs(form - y).max() <= 1e-6 * np.abs(y).max()), None)
    return Change("transformed", f"{name} is {other} {what}.", "Undo that in the conversion.") if what else None


def describe_weights(changes: WeightChanges, pairs: Sequence[WeightPair]) -> Explanation:
    found = [changes.of(pair) for pair in pairs[:_MOST_DESCRIBED]]
    more = f" {len(pairs) - len(found)} more of its weights differ." if len(pairs) > len(found) else ""
    sides = {change.side for change in found}
    return Explanation(
        " ".join(dict.fromkeys(sentence(change.message) for change in found)) + more,
        pairs[0].a.call.place,
        pairs[0].b.call.place,
        cause="weights",
        side=sides.pop() if len(sides) == 1 else None,
        fix=" ".join(dict.fromkeys(change.fix for change in found)),
        kind=" ".join(sorted({change.kind for change in found})),
    )
