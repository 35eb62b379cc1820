"""Pair the two models' outputs: by key where they share it, and the rest by position."""

from dataclasses import dataclass

from onnxdiff.core.capture import Capture


@dataclass(frozen=True)
class OutputPair:
    path: str
    a: str | None
    b: str | None


def pair_outputs(a: Capture, b: Capture) -> list[OutputPair]:
    # Index paths such as `0` and `1.0` are positions, and say nothing once the two results are nested differently.
    shared = {path for path in a.outputs if path in b.outputs and not path.replace(".", "").isdigit()}
    if a.outputs.keys() <= b.outputs.keys() or b.outputs.keys() <= a.outputs.keys():
        shared = a.outputs.keys() & b.outputs.keys()
    spare = [path for path in b.outputs if path not in shared]
    pairs = []
    for path, value in a.outputs.items():
        partner = path if path in shared else spare.pop(0) if spare else None
        pairs.append(OutputPair(path, value, None if partner is None else b.outputs[partner]))
    pairs += [OutputPair(path, None, b.outputs[path]) for path in spare]
    # An older capture left the objects in its result closed, and has a remark on each.
    closed = any(
        each.literals is None and any(x.message.startswith("Output ") for x in each.remarks) for each in (a, b)
    )
    return [pair for pair in pairs if (pair.a and pair.b) or not closed]
