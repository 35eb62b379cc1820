"""Find a source for each entry of A's checkpoint, and account for those that have none."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxdiff.conversion.entries import Entries
from onnxdiff.conversion.formulas import Formula, entry, is_copy, sources_of, substituted
from onnxdiff.conversion.generalising import generalised
from onnxdiff.conversion.patterns import by_names, by_siblings
from onnxdiff.conversion.weight_map import WeightMap
from onnxdiff.core.capture import Capture
from onnxdiff.core.layout import squeezed

_COUNTER = "num_batches_tracked"


@dataclass
class Conversion:
    a: Entries
    b: Entries
    formulas: dict[str, Formula] = field(default_factory=dict)
    inferred: list[str] = field(default_factory=list)
    """The keys that were paired by pattern."""
    tables: set[str] = field(default_factory=set)
    """The keys that A read and does not train, and for which the comparison found no counterpart."""

    @property
    def open(self) -> list[str]:
        return [key for key in self.a if key not in self.formulas and key not in self.tables]

    @property
    def unused(self) -> list[str]:
        used = {key for formula in self.formulas.values() for key in sources_of(formula)}
        return [key for key in self.b if key not in used]

    @property
    def left_over(self) -> list[str]:
        return [key for key in self.unused if not key.endswith(_COUNTER)]

    @property
    def missing(self) -> list[str]:
        """The trained entries without a source. A buffer counts if B has one like it to spare, as a codebook may be."""
        spare = {squeezed(self.b[key].shape) for key in self.left_over}
        return [
            key
            for key in self.open
            if not self.a[key].buffer
            or key.endswith(("running_mean", "running_var"))
            or (squeezed(self.a[key].shape) in spare and not key.endswith(_COUNTER))
        ]

    @property
    def copied(self) -> int:
        return sum(map(is_copy, self.formulas.values()))

    def add_run(self, formulas: Mapping[str, Formula]) -> bool:
        """Take what a run has paired. A later run may only pair what is still free on both sides."""
        free = set(self.unused)
        new = {
            key: formulas[key] for key in self.open if key in formulas and free.issuperset(sources_of(formulas[key]))
        }
        self.formulas |= new
        return bool(new)

    def add_tables(self, a: Capture) -> None:
        read = {name for call in a.calls for name in call.inputs}
        normalising = {name for call in a.calls if "norm" in call.place.op.lower() for name in call.inputs}
        frozen = (key for key in self.open if key in read - normalising and not a.values[key].requires_grad)
        spare = {squeezed(self.b[key].shape) for key in self.left_over}
        self.tables |= {key for key in frozen if squeezed(self.a[key].shape) not in spare}

    def add_siblings(self) -> None:
        self._infer(by_siblings(self.formulas, {key: self.a[key].shape for key in self.open}, self.b))

    def add_names(self, *, alike: bool) -> None:
        self._infer(by_names(self.formulas, self.open, self.a, self.b, alike=alike))

    def as_map(self) -> WeightMap:
        """In the checkpoints' keys, of which a tied tensor has several."""
        names = {name: entry(each.keys[0]) for name, each in self.b.items()}
        formulas = {
            key: substituted(self.formulas[x], names) for x in self.a if x in self.formulas for key in self.a[x].keys
        }
        unused = [key for name in self.unused for key in self.b[name].keys]
        return generalised(
            formulas,
            {each.keys[0]: each.shape for each in self.b.values()},
            unused,
            (key for name, each in self.a.items() if name not in self.formulas for key in each.keys),
            [list(each.keys) for each in self.b.values() if len(each.keys) > 1 and each.keys[0] not in unused],
        )

    def _infer(self, formulas: Mapping[str, Formula]) -> None:
        self.formulas |= formulas
        self.inferred += [key for key in formulas if not key.endswith(_COUNTER)]
