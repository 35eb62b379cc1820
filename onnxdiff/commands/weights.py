"""`--weights-a`, `--weights-b` and `--random-weights`, which come before any pipeline."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from onnxdiff.commands.options import Options
from onnxdiff.core.claims import Observable
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.patterns import covers_path
from onnxdiff.core.report import SIDES, SideName, finding_at
from onnxdiff.core.result import Result, observed
from onnxdiff.core.text import counted, listed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.side import Side


def load_weights(sides: Mapping[SideName, Side], options: Options, inputs: Inputs) -> Result:
    """Notes on the keys that a checkpoint lacks or has to spare. One that loads only in part rules out a match."""
    files = {name: path for name, path in zip(SIDES, (options.weights_a, options.weights_b), strict=True) if path}
    if options.random_weights:
        from onnxdiff.sides.weights import draw_weights  # It needs onnx, as the imports below do.

        sides["b"].perform(partial(draw_weights, inputs), "drawing weights")
    result = Result()
    for name, key in reversed(_keys(files, options.checkpoint_key).items()):  # With one model at a time, B comes first.
        result += _load(sides[name], name, files[name], key, options)
    return result


def _keys(files: Mapping[SideName, Path], key: str | None) -> dict[SideName, str | None]:
    """Of two files, the key is for those that have it. If none has, loading says so."""
    keys: dict[SideName, str | None] = dict.fromkeys(files, key)
    if key and len(files) > 1:
        from onnxdiff.storage.checkpoints import open_checkpoint
        from onnxdiff.storage.weight_sets import has_key

        lacking = [name for name, path in files.items() if not has_key(open_checkpoint(path), key)]
        if len(lacking) == 1:
            keys[lacking[0]] = None
    return keys


def _load(side: Side, name: SideName, path: Path, key: str | None, options: Options) -> Result:
    from onnxdiff.sides.checkpoint import load_checkpoint

    loaded = side.perform(partial(load_checkpoint, path.absolute(), key), f"loading {path}")
    notes = tuple(finding_at(name, None, "weights", remark) for remark in loaded.remarks)
    untrained = [weight for weight in loaded.untrained if not any(covers_path(x, weight) for x in options.ignore)]
    if not untrained:
        return Result(notes=notes)
    layer = untrained[0].rpartition(".")[0] or untrained[0]
    doubt = (
        f"{path} has no value for {counted(len(untrained), 'trained weight')} of {name}: {listed(untrained, 12)}. "
        f"Give a whole checkpoint, or pass --ignore {layer} to keep the values that {name} was built with"
    )
    if options.save_weights or options.save_map:
        raise OnnxdiffError(f"Nothing was written: {doubt}.")
    return observed(Observable("checkpoint", f"the weights of {name}"), doubt=doubt) + Result(notes=notes)
