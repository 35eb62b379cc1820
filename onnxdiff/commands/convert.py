"""The command `convert`. It opens no side, and so has no use for the skeleton."""

from pathlib import Path

from onnxdiff.conversion.applying import as_held, converted, known_keys
from onnxdiff.conversion.weight_map import read_map
from onnxdiff.core.files import check_outputs
from onnxdiff.core.text import counted, listed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.storage.checkpoint_names import is_pretrained
from onnxdiff.storage.checkpoints import files_of, open_checkpoint, shards_of, write_checkpoint
from onnxdiff.storage.limits import Refused
from onnxdiff.storage.weight_sets import unwrapped, weight_set


def convert_checkpoint(checkpoint: Path, map_file: Path, output: Path, key: str | None = None) -> str:
    """`key` chooses among several sets of weights. Gives a sentence on what was written."""
    everything, weight_map = open_checkpoint(checkpoint), read_map(map_file)
    known = known_keys(weight_map)

    def naming(name: str) -> str | None:
        return next(filter(known.fullmatch, (name, unwrapped(name))), None)

    source = weight_set(checkpoint, everything, naming, key)
    try:
        tensors = converted(weight_map, as_held(weight_map, source.tensors, pretrained=is_pretrained(checkpoint)))
        check_outputs([*{output, *shards_of(output, tensors)}], read=[map_file, *files_of(checkpoint)])
        write_checkpoint(output, tensors, weight_map.framework)
    except Refused as error:
        raise OnnxdiffError(f"Cannot convert {checkpoint} with {map_file}: {error}. Nothing was written.") from None
    said = f"Wrote {counted(len(tensors), 'tensor')} to {output}, from {len(source.tensors)}. {source.remark}".strip()
    if weight_map.not_written:
        said += f" It leaves out what the model keeps as it was built: {listed(weight_map.not_written)}."
    return said
