"""The conversion that a porter's own script makes: each weight from the one of the same name."""

from onnxdiff.conversion.entries import Entries
from onnxdiff.conversion.formulas import Formula, entry
from onnxdiff.conversion.further_runs import weights_read
from onnxdiff.conversion.patterns import layer_of, leaf_of
from onnxdiff.core.capture import Capture


def namesakes(a: Entries, b: Entries, run_a: Capture, *, alike: bool) -> dict[str, Formula]:
    """Empty unless every trained weight that ran in A has one. `alike` says that both are of one framework."""
    in_b = {(layer_of(key), leaf_of(key)): key for key in b}
    formulas = {}
    for key in sorted(weights_read(run_a) & a.keys()):
        own, source = a[key], in_b.get((layer_of(key), leaf_of(key)))
        turned = own.layer == "linear" and len(own.shape) == 2 and not alike
        if source and b[source].shape == own.shape[:: -1 if turned else 1]:
            formulas[key] = entry(source) + ".T" * turned
        elif own.trained:
            return {}
    return formulas
