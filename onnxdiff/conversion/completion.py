"""Find a source for each entry of A's checkpoint, and account for those that have none."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from onnxdiff.conversion.entries import Entries
from onnxdiff.conversion.formulas import Formula, entry, is_copy, sources_of, substituted, without_indices
from onnxdiff.conversion.further_runs import weights_read
from onnxdiff.conversion.generalising import generalised
from onnxdiff.conversion.patterns import by_names, by_siblings
from onnxdiff.conversion.weight_map import WeightMap
from onnxdiff.core.arrays import is_constant, same_bits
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
    compared: set[str] = field(default_factory=set)
    """The keys that ran on an input that was compared."""
    twins: dict[str, str] = field(default_factory=dict)
    """For a key of B that ran and is left over, a source with the same values: A ties the two."""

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
        spare = [sorted(squeezed(self.b[key].shape)) for key in self.left_over]
        return [
            key
            for key in self.open
            if self.a[key].trained or (sorted(squeezed(self.a[key].shape)) in spare and not key.endswith(_COUNTER))
        ]

    @property
    def copied(self) -> int:
        return sum(map(is_copy, self.formulas.values()))

    def unchecked(self, reached: Iterable[str]) -> list[str]:
        """The keys with a source that nothing confirms, given those that fresh inputs have reached."""
        known = self.compared.union(reached)
        return [key for key in self.formulas if key not in known and not key.endswith(_COUNTER)]

    def in_stacks(self, keys: Iterable[str]) -> set[str]:
        """Those of these keys that are cut from a tensor of B of which other parts are confirmed, as an expert is."""
        doubted = set(keys)
        confirmed = (self.formulas[key] for key in self.formulas if key not in doubted)
        forms = {without_indices(formula) for formula in confirmed}
        return {key for key in doubted if without_indices(self.formulas[key]) in forms}

    def add_run(self, formulas: Mapping[str, Formula]) -> bool:
        """Take what a run has paired. A later run may only pair what is still free on both sides."""
        free = set(self.unused)
        new = {
            key: formulas[key] for key in self.open if key in formulas and free.issuperset(sources_of(formulas[key]))
        }
        self.formulas |= new
        return bool(new)

    def add_tables(self, a: Capture) -> None:
        read = weights_read(a)
        normalising = {name for call in a.calls if "norm" in call.place.op.lower() for name in call.inputs}
        frozen = (key for key in self.open if key in read - normalising and not a.values[key].requires_grad)
        spare = {squeezed(self.b[key].shape) for key in self.left_over}
        self.tables |= {key for key in frozen if squeezed(self.a[key].shape) not in spare}

    def add_twins(self, b: Capture) -> None:
        unused, read = set(self.unused), weights_read(b)
        for key in (key for key in self.left_over if key in read and not is_constant(b.tensors[key])):
            alike = (x for x in self.b if x not in unused and self.b[x].shape == self.b[key].shape)
            if twin := next((x for x in alike if same_bits(b.tensors[x], b.tensors[key])), None):
                self.twins[key] = twin

    def add_siblings(self) -> None:
        self._infer(by_siblings(self.formulas, {key: self.a[key].shape for key in self.open}, self.b))

    def add_names(self, *, alike: bool) -> None:
        self._infer(by_names(self.formulas, self.open, self.a, self.b, alike=alike))

    def forget(self, keys: Container[str]) -> None:
        """Leave these keys without a source again."""
        self.formulas = {key: formula for key, formula in self.formulas.items() if key not in keys}
        self.inferred = [key for key in self.inferred if key not in keys]

    def as_map(self) -> WeightMap:
        """In the checkpoints' keys, of which a tied tensor has several."""
        names = {name: entry(each.keys[0]) for name, each in self.b.items()}
        formulas = {
            key: substituted(self.formulas[x], names) for x in self.a if x in self.formulas for key in self.a[x].keys
        }
        unused = [key for name in self.unused if name not in self.twins for key in self.b[name].keys]
        tied = {name: list(each.keys) for name, each in self.b.items() if each.keys[0] not in unused}
        for name, twin in self.twins.items():
            tied[twin] += tied.pop(name)
        return generalised(
            formulas,
            {each.keys[0]: each.shape for each in self.b.values()},
            unused,
            (key for name, each in self.a.items() if name not in self.formulas for key in each.keys),
            [keys for keys in tied.values() if len(keys) > 1],
        )

    def _infer(self, formulas: Mapping[str, Formula]) -> None:
        self.formulas |= formulas
        self.inferred += [key for key in formulas if not key.endswith(_COUNTER)]
