"""`onnxdiff convert`: apply a map of weights to a checkpoint."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxdiff.cli.status import reporting_errors
from onnxdiff.core.text import printable

_CHECKPOINT = "B's weights: safetensors, .pdparams or a file of torch.save, an index of shards, or a folder with one."
_OUTPUT = "A's weights: .safetensors, .pdparams, .pt, .pth or .bin. Add .index.json to the name for shards."
_KEY = "Which of the checkpoint's sets of weights to convert, as state_dict_ema."


def convert(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help=_CHECKPOINT)],
    map_file: Annotated[Path, Option("--map", metavar="FILE", help="A map that `compare --save-map` wrote.")],
    output: Annotated[Path, Option(metavar="FILE", help=_OUTPUT)],
    checkpoint_key: Annotated[str | None, Option(metavar="KEY", help=_KEY)] = None,
) -> None:
    """Convert a checkpoint with a map, one tensor at a time. No model is run.

    Exit status: 0 written, 2 an error.
    """
    with reporting_errors(verbose=False):
        from onnxdiff.commands.convert import convert_checkpoint

        print(printable(convert_checkpoint(checkpoint, map_file, output, checkpoint_key)))
