"""The command `convert`. It opens no side, and so has no use for the skeleton."""

import re
from pathlib import Path

from onnxdiff.conversion.applying import converted
from onnxdiff.conversion.weight_map import read_map
from onnxdiff.core.files import check_outputs
from onnxdiff.core.text import counted, listed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.storage.checkpoints import files_of, open_checkpoint, shards_of, write_checkpoint
from onnxdiff.storage.limits import Refused


def convert_checkpoint(checkpoint: Path, map_file: Path, output: Path) -> str:
    """Gives a sentence on what was written."""
    if re.search(r"-\d{5}-of-(?!00001)\d{5}$", checkpoint.stem):
        raise OnnxdiffError(f"{checkpoint} is one shard of a checkpoint. Name their index, or the folder.")
    weight_map, source = read_map(map_file), open_checkpoint(checkpoint)
    try:
        tensors = converted(weight_map, source)
        check_outputs([*{output, *shards_of(output, tensors)}], read=[map_file, *files_of(checkpoint)])
        write_checkpoint(output, tensors)
    except Refused as error:
        raise OnnxdiffError(f"Cannot convert {checkpoint} with {map_file}: {error}. Nothing was written.") from None
    left = f" It leaves out what the model keeps as it was built: {listed(weight_map.not_written)}."
    return (
        f"Wrote {counted(len(tensors), 'tensor')} to {output}, from {len(source)}.{left * bool(weight_map.not_written)}"
    )
