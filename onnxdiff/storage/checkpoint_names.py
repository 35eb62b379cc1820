"""What the names of files and keys say: which file of a folder holds the weights, and what only training needs."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from onnxdiff.storage.limits import Refused

INDEX = ".index.json"
SUFFIXES = (".safetensors", ".pdparams", ".pt", ".pth", ".bin", ".ckpt")
TRAINING_STATE = re.compile(
    r"(?<![a-z])(opt|optim|optimi[sz]er|scheduler|scaler|rng|random_state|training_arg|master_weight)s?(?![a-z])"
)
AVERAGED = re.compile(r"(?<![a-z])(ema|swa|shadow)(?![a-z])", re.IGNORECASE)
"""A word that marks a running average of the weights."""

_CONFIG = "config.json"
_SHARD = re.compile(r"[-_]\d+-of-(?!0*1\.)\d+\.")
# In the order in which from_pretrained looks for them.
_LIBRARY_FILES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "model_state.pdparams",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)


def checkpoint_file(path: Path) -> Path:
    """The file or the index of shards that `path` stands for. Raises `Refused` for one shard of several."""
    file = _in_folder(path) if path.is_dir() else path
    if _SHARD.search(file.name):
        raise Refused("it is only one shard of a checkpoint. Name the shards' index, or a folder that has the index")
    return file


def is_pretrained(path: Path) -> bool:
    """Whether it is a folder of `save_pretrained`, or the file that `from_pretrained` reads in one."""
    folder = path if path.is_dir() else path.parent
    if not (folder / _CONFIG).is_file():
        return False
    file = checkpoint_file(path)
    return file == _library_file(folder, [name for name in _LIBRARY_FILES if _is_paddle(name) == _is_paddle(file.name)])


def _in_folder(folder: Path) -> Path:
    endings = [*(suffix + INDEX for suffix in SUFFIXES), *SUFFIXES]
    files = [file for ending in endings for file in sorted(folder.glob(f"[!.]*{ending}"))]
    files = [file for file in files if not TRAINING_STATE.search(file.name)]
    if not files:
        raise Refused("it holds no checkpoint")
    chosen = _library_file(folder)
    if chosen:
        rivals = [file for file in files if AVERAGED.search(file.name) or file.name.startswith("adapter_model")]
    else:
        chosen = files[0]
        # The same name in another format is the same weights, and shards belong to their index.
        stem = chosen.name.removesuffix(INDEX).rpartition(".")[0]
        rivals = [file for file in files if file.stem != stem and not _SHARD.search(file.name)]
    # The two frameworks store matrices the other way round, and a square one fits either way.
    rivals += [file for file in files if _is_paddle(file.name) != _is_paddle(chosen.name)]
    if rival := next((file for file in rivals if file != chosen), None):
        raise Refused(f"it holds both {chosen.name} and {rival.name}. Name one file")
    return chosen


def _is_paddle(name: str) -> bool:
    return name.removesuffix(INDEX).endswith(".pdparams")


def _library_file(folder: Path, names: Sequence[str] = _LIBRARY_FILES) -> Path | None:
    with suppress(OSError, ValueError, LookupError, TypeError):  # Any program may have left a file of this name.
        return folder / Path(json.loads((folder / _CONFIG).read_bytes())["transformers_weights"]).name
    files = (folder / (name + ending) for name in names for ending in ("", INDEX))
    return next((file for file in files if file.is_file()), None)
