"""What the trials vary. They combine variations, so that a clean pair needs five more runs of each model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxdiff.core.capture import Capture
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.text import listed
from onnxdiff.core.trial import Trial
from onnxdiff.verify.trials import inputs as vary
from onnxdiff.verify.trials.inputs import Shapes
from onnxdiff.verify.trials.roles import limits_of, roles_of

_LARGE_INPUT, _LARGE_SAMPLE = 4096, 1 << 16  # elements
LARGER, SMALLER, _FAR_LARGER = 8.0, 1 / 32, 64.0


@dataclass(frozen=True)
class Variation:
    values: int = 0
    """The seed of other values. With 0 they stay."""
    scale: float = 1.0
    shapes: Shapes | None = None
    padding: bool = False
    weights: bool = False
    second_call: bool = False
    uneven: bool = False

    def parts(self) -> Iterator["Variation"]:
        """Each of its variations alone, the plainest first."""
        yield from (replace(GIVEN, **{x: getattr(self, x)}) for x in ("padding", "weights", "values", "second_call"))
        yield Variation(scale=self.scale)
        yield Variation(shapes=self.shapes, values=self.values)


GIVEN = Variation()
WIDER = (Variation(scale=_FAR_LARGER), Variation(uneven=True))
"""Only for a pair in which some region is known to differ on other values."""


class Variations:
    """Of one set of inputs."""

    def __init__(self, given: Inputs, captures: Sequence[Capture], *, has_weights: bool = False) -> None:
        self._given, self._has_weights = given, has_weights
        self._roles, self._limits = roles_of(given, captures), limits_of(captures)
        self._shapes = vary.shapes_of(given)
        self._declared = [each.dynamic_axes for each in captures if len(each.inputs) == len(self._shapes)]
        self._elements = sum(array.size for array in given.arrays())
        self.has_large_samples = self._elements >= _LARGE_SAMPLE * (vary.batch_size(self._shapes) or 1)
        self._pads = not same_arrays(given, vary.padded(given, self._roles))
        self.scales = not same_arrays(given, vary.scaled(given, self._roles, LARGER))

    def rounds(self, *, other_shapes: bool = True) -> list[list[Variation]]:
        """Each round is one trial: the first of its variations that the model takes."""
        small, single = (vary.with_batch(self._shapes, size) for size in (None, 1))
        few = self._few_samples()
        hidden = Variation(padding=self._pads, weights=self._has_weights)
        larger, smaller = (LARGER, SMALLER) if self.scales else (1.0, 1.0)
        rounds: list[tuple[Variation, Sequence[Shapes | None]]] = [
            (replace(hidden, values=1), [small, None]),
            (Variation(values=2, scale=larger), [few, None]),
            (replace(hidden, values=3, scale=smaller, second_call=True, padding=False), [single, None]),
            (Variation(values=4, padding=self._pads), vary.other_sizes(self._given, few, self._limits)),
        ]
        for declared in self._declared if other_shapes else ():
            rounds += [(Variation(values=5), vary.other_lengths(self._shapes, declared, name)) for name in declared]
        found = []
        for variation, shapes in rounds:
            fitting = [None if each == self._shapes else each for each in (shapes if other_shapes else [None])]
            options = [replace(variation, shapes=each) for each in fitting]
            # Where the model refuses the rest, other values alone still tell something.
            found.append([*dict.fromkeys([*options, *([Variation(variation.values)] * (None in fitting))])])
        return [options for options in found if options]

    def _few_samples(self) -> Shapes:
        """Of a large batch, a few samples tell as much as all. It takes two to show samples that mix."""
        few = vary.with_batch(self._shapes, 2 if self.has_large_samples else None)
        is_fewer = (vary.batch_size(few) or 0) < (vary.batch_size(self._shapes) or 0)
        return few if is_fewer and self._elements > _LARGE_INPUT else self._shapes

    def trial(self, variation: Variation) -> Trial:
        def made(scale: float, seed: int) -> Inputs:
            inputs = self._given
            if scale != 1 or variation.uneven:
                inputs = vary.scaled(inputs, self._roles, scale, unevenly=variation.uneven)
            inputs = vary.resized(inputs, variation.shapes) if variation.shapes else inputs
            inputs = vary.with_other_values(inputs, self._roles, seed) if seed else inputs
            return vary.padded(inputs, self._roles) if variation.padding else inputs

        first = made(variation.scale, variation.values)
        return Trial(made(1.0, 2 * variation.values), earlier=first) if variation.second_call else Trial(first)

    def name(self, variation: Variation) -> str:
        return listed(self.words(variation), 8) if variation != GIVEN else "the given input"

    def words(self, variation: Variation) -> list[str]:
        scale, shapes = variation.scale, variation.shapes
        batch = shapes and vary.batch_size(shapes)
        only_batch = batch and shapes == vary.with_batch(self._shapes, batch)
        said = {
            f"a batch of {batch}"
            if only_batch
            else f"inputs of {', '.join(str(list(x)) for x in shapes or ())}": shapes,
            "other values": variation.values and scale == 1 and not shapes,
            f"values times {scale:g}" if scale > 1 else f"values divided by {1 / scale:g}": scale != 1,
            "values of very unequal sizes": variation.uneven,
            "padding": variation.padding,
            "other values in the constant weights": variation.weights,
            "a second call": variation.second_call,
        }
        return [words for words, applies in said.items() if applies]


def same_arrays(a: Inputs, b: Inputs) -> bool:
    own, other = a.arrays(), b.arrays()
    return len(own) == len(other) and all(
        x.shape == y.shape and bool(np.all((x == y) | (x != x))) for x, y in zip(own, other, strict=True)
    )
