"""Run layers that the models did not run, by themselves. Nothing says what such a layer takes, so inputs are tried."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod

import numpy as np

from onnxdiff.conversion.counterparts import Counterparts
from onnxdiff.conversion.entries import Entries
from onnxdiff.conversion.formulas import ANY_NUMBER, NUMBER
from onnxdiff.core.capture import Capture
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.layout import Shape
from onnxdiff.core.place import is_inside
from onnxdiff.core.scratch import scratch_folder
from onnxdiff.errors import NotEvaluable
from onnxdiff.recording.fitting import fitted
from onnxdiff.recording.trainer import leaving_no_trace
from onnxdiff.sides.local import LocalSide
from onnxdiff.sides.side import Side
from onnxdiff.sides.variant import Variant, call_layers

_BATCH, _TOKENS = 2, 11
_MOST_WIDTHS, _MOST_SEEN, _MOST_ELEMENTS = 6, 64, 1 << 22
_OTHER_AXES = {3: (1, 0, 2), 4: (0, 2, 3, 1)}
"""By rank, how else A may arrange B's input: torch's attention has the batch second, and a port may be NHWC."""


@dataclass(frozen=True)
class Form:
    """A layer's arguments."""

    shapes: tuple[Shape, ...]
    ids_below: int = 0
    """If not 0, they are whole numbers."""
    axes: Shape = ()
    """If any, they are transposed so."""

    def drawn(self, seed: int) -> list[np.ndarray]:
        """Arrays of this form. The same seed gives the same numbers, whatever the axes."""
        random = np.random.default_rng(seed)
        if self.ids_below:
            return [random.integers(0, self.ids_below, shape) for shape in self.shapes]
        arrays = [random.standard_normal(shape, np.float32) for shape in self.shapes]
        return [array.transpose(self.axes).copy() for array in arrays] if self.axes else arrays


@dataclass(frozen=True)
class Trial:
    layers: Counterparts
    form: Form
    """For A. B takes it with its axes unchanged."""


def variants_for(trials: Sequence[Trial], seed: int) -> tuple[Variant, Variant]:
    """For each side, one run whose outputs are those of the trials, in order."""
    own = tuple(each.form.drawn(seed) for each in trials)
    others = tuple(replace(each.form, axes=()).drawn(seed) for each in trials)
    return (
        Variant(Inputs(own), layers=[each.layers.a for each in trials]),
        Variant(Inputs(others), layers=[each.layers.b for each in trials]),
    )


class InputSearch:
    """Finds inputs that a layer of A and its counterpart both take."""

    def __init__(self, sides: tuple[Side, Side], entries: Entries, capture: Capture) -> None:
        """`entries` and `capture` are B's. An idle head often takes a value of a shape that the model has made."""
        self._sides, self._entries = sides, entries
        made = (capture.values[name].shape for call in reversed(capture.calls) for name in call.outputs)
        self._seen = [shape for shape in dict.fromkeys(made) if len(shape) > 1 and all(shape)][:_MOST_SEEN]
        self._known: dict[object, list[Form]] = {}

    def trials(self, candidates: Iterable[Counterparts]) -> list[Trial]:
        """For the outermost of these layers that run. One has two where A takes two orders of axes."""
        trials: list[Trial] = []
        for layers in candidates if all(side.live for side in self._sides) else ():
            others = (each.layers for each in trials if each.layers.answers_for != layers.answers_for)
            if any(is_inside(layers.a, each.a) or is_inside(layers.b, each.b) for each in others):
                continue
            shapes = tuple(each.shape for key, each in self._entries.items() if is_inside(key, layers.b))
            # A hundred experts take one search.
            kind = NUMBER.sub(ANY_NUMBER, layers.a), NUMBER.sub(ANY_NUMBER, layers.b), shapes
            if kind not in self._known:
                self._known[kind] = self._search(layers, shapes)
            trials += [Trial(layers, form) for form in self._known[kind]]
        return trials

    def _search(self, layers: Counterparts, weights: Sequence[Shape]) -> list[Form]:
        def first(side: Side, layer: str, forms: Sequence[Form]) -> Form | None:
            with suppress(NotEvaluable):  # A wrong guess can bring a worker down.
                return side.perform(partial(_first_that_runs, layer, forms), f"running {layer} alone")
            return None

        forms = [x for x in dict.fromkeys(self._guesses(weights)) if max(map(prod, x.shapes)) <= _MOST_ELEMENTS]
        while form := first(self._sides[1], layers.b, forms):
            arranged = [form]
            if axes := _OTHER_AXES.get(len(form.shapes[0])):
                arranged.append(replace(form, axes=axes))
            if taken := [each for each in arranged if first(self._sides[0], layers.a, [each])]:
                return taken
            forms = forms[forms.index(form) + 1 :]
        return []

    def _guesses(self, weights: Sequence[Shape]) -> Iterator[Form]:
        """The likeliest first. As a rule the first weight reads the input, and has its width as a size."""
        widths = list(dict.fromkeys(size for shape in weights for size in (*shape[:2][::-1], *shape[2:])))
        del widths[_MOST_WIDTHS:]
        shapes: list[Shape] = []
        for width in widths:
            shapes += [(_BATCH, _TOKENS, width), (_BATCH, width)]
            shapes += [(_BATCH, width, *size) for size in ((32,), (16, 16), (8, 8, 8))]
        shapes += [*self._seen, (_BATCH, *weights[0])]
        if len(weights[0]) > 2:  # A kernel, which may be large, and may read only one group of the channels.
            filters, channels, *window = weights[0]
            groups = (count for count in range(1, filters + 1) if filters % count == 0)
            shapes += [(_BATCH, channels * count, *(4 * size for size in window)) for count in groups]
        yield from (Form((shape,)) for shape in shapes)
        # No table in it has fewer rows than this. An id out of range would end all work on a GPU.
        if rows := [shape[0] for shape in weights if len(shape) == 2]:
            yield Form(((_BATCH, _TOKENS),), ids_below=min(rows))
        for count in (2, 3):
            yield from (Form((shape,) * count) for shape in shapes)
            for sizes in product(widths[:4], repeat=count):
                yield Form(tuple((_BATCH, _TOKENS, size) for size in sizes))
                yield Form(tuple((_BATCH, size) for size in sizes))


def _first_that_runs(name: str, forms: Sequence[Form], side: LocalSide) -> Form | None:
    converter = side.converter
    if (layer := converter.modules(side.model).get(name)) is None:
        return None
    traits = [converter.traits(tensor) for tensor in converter.parameters(layer).values()]
    with (
        scratch_folder() as folder,
        converter.running(layer, train=False, device=None),
        leaving_no_trace(converter, layer, folder),
    ):
        for form in forms:
            with suppress(Exception):
                arrays = fitted(Inputs(tuple(form.drawn(0))), traits)[0].args
                call_layers(converter, [""], layer, [converter.to_tensor(x, side.device) for x in arrays])
                return form
    return None
