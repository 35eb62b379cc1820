"""`--map`: the formulas that the user states. Unlike the map of `convert`, it may cover only some weights."""

import re
from pathlib import Path

import numpy as np

from onnxdiff.conversion.applying import Instance, instances
from onnxdiff.conversion.entries import Entries
from onnxdiff.conversion.formulas import Formula, entry
from onnxdiff.conversion.transforms import source_names, transformed
from onnxdiff.conversion.weight_map import read_map
from onnxdiff.core.capture import Capture
from onnxdiff.errors import OnnxdiffError
from onnxdiff.storage.lazy import LazyTensor
from onnxdiff.storage.limits import Refused


def stated_formulas(path: Path, a: Entries, b: Entries, capture_b: Capture) -> dict[str, Formula]:
    """By the names in the captures. A rule has the keys of the checkpoints, of which a tied tensor has several."""
    names_a, names_b = ({key: name for name, each in side.items() for key in each.keys} for side in (a, b))
    shapes = {key: b[name].shape for key, name in names_b.items()}
    formulas: dict[str, Formula] = {}
    made: set[str] = set()
    for number, rule in enumerate(read_map(path).rules, 1):
        try:
            found = instances(rule, shapes)
            fitting = [each for each in found if not each.misfit(shapes)]
            if not fitting and rule.at_least != 0:
                raise Refused(
                    f"b does not fit it: {found[0].misfit(shapes) if found else 'it lacks ' + rule.sources[0]}"
                )
            for each in fitting:
                if each.to not in names_a or each.to in made:
                    raise Refused(f"it makes {each.to} again" if each.to in made else f"a has no {each.to}")
                name, sources = names_a[each.to], [names_b[key] for key in each.sources]
                _check_shape(each, a[name].shape, sources, capture_b)
                made.add(each.to)
                formulas.setdefault(name, _formula(each, sources))
        except Refused as error:
            raise OnnxdiffError(f"Cannot use rule {number} of {path}: {error}.") from None
    return formulas


def _check_shape(instance: Instance, wanted: tuple[int, ...], sources: list[str], b: Capture) -> None:
    values = (b.values[name] for name in sources)
    empty = [LazyTensor.of(np.broadcast_to(np.zeros((), each.dtype), each.shape)) for each in values]
    if (shape := transformed(instance.rule.transform, empty, instance.numbers).shape) != wanted:
        raise Refused(f"its transform gives the shape {list(shape)}, and a's {instance.to} has {list(wanted)}")


def _formula(instance: Instance, sources: list[str]) -> Formula:
    words = {name: str(number) for name, number in instance.numbers.items()}
    words |= zip(source_names(len(sources)), map(entry, sources), strict=True)
    return re.sub(r"(?<![\w.])[a-z]\w*", lambda word: words.get(word[0], word[0]), instance.rule.transform.strip())
