"""Read and write checkpoints one tensor at a time: safetensors, Paddle's pickles and torch's files, whole or sharded.

No framework is imported, and no code is run from a file. A file is read by its content, and written by its name.
"""

import json
import pickle
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, cast

import ml_dtypes
import numpy as np

from onnxdiff.core.files import replacing
from onnxdiff.core.text import printable
from onnxdiff.errors import OnnxdiffError, short_reason
from onnxdiff.storage import tensors as safetensors
from onnxdiff.storage import torch_files
from onnxdiff.storage.checkpoint_names import INDEX, SUFFIXES, checkpoint_file
from onnxdiff.storage.lazy import LazyTensor
from onnxdiff.storage.limits import Refused
from onnxdiff.storage.pickles import PickledArray, PickledTensor, Unbuilt, Unpickler, leaves
from onnxdiff.storage.torch_files import named, pushed, tupled

_SHARD_BYTES = 4 << 30
_PADDLE_SLICES = "UnpackBigParamInfor@@"
# The libraries go by this mark in a safetensors file. PaddleNLP refuses "pt" and "pd", and transformers 4 refuses "np".
_FORMAT_MARKS = {"torch": "pt", "paddle": "np"}


def open_checkpoint(path: Path) -> dict[str, LazyTensor]:
    """Every tensor by key, none of them read yet. `path` is a file, an index of shards, or a folder with either.

    Nested keys are joined with dots, and what is no tensor is skipped. `weight_set` finds a model's part.
    """
    with _reading(path):
        file = checkpoint_file(path)
    return _tensors(file)


def _tensors(file: Path) -> dict[str, LazyTensor]:
    with _reading(file):
        if file.suffix == ".json":
            return _shards(file)
        loaded = _load(file)
        held = leaves(loaded, objects=True)
        weights = ((key, item) for key, item in held if not isinstance(item, PickledTensor) or item.is_weight())
        found = [(key, tensor) for key, item in weights if (tensor := _lazy(item, file))]
        if not found or isinstance(loaded, PickledTensor):
            raise Refused("it holds no tensors by name")
        if len(dict(found)) < len(found):
            raise Refused("two tensors in it have the same dotted name")
        return dict(found)


def read_saved(path: Path) -> Any:
    """Whatever `torch.save` or `paddle.save` was given, in its dicts, lists and tuples, with arrays for tensors."""

    def built(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: built(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return type(item)(map(built, item))
        if tensor := _lazy(item, path):
            return tensor.read()
        if isinstance(item, Unbuilt):
            raise Refused(f"it asks for {type(item).__name__}, and no code is run from such a file")
        if not isinstance(item, int | float | str | None):
            raise Refused("it holds something other than tensors, numbers and text")
        return item

    with _reading(path):
        loaded = _load(path)
        list(leaves(loaded))  # refuses endless nesting
        return built(loaded)


def files_of(path: Path) -> list[Path]:
    """Those that `open_checkpoint` has read."""
    path = checkpoint_file(path)
    names = json.loads(path.read_bytes())["weight_map"].values() if path.suffix == ".json" else ()
    return [path, *map(path.with_name, set(names))]


def shards_of(path: Path, tensors: Mapping[str, LazyTensor]) -> Mapping[Path, Mapping[str, LazyTensor]]:
    """What goes into each file. Only a name such as model.safetensors.index.json gets more than one."""
    single = path.with_name(path.name.removesuffix(INDEX))
    if single.suffix not in SUFFIXES:
        raise OnnxdiffError(f"Cannot tell the format of {path}. End its name in one of {', '.join(SUFFIXES)}.")
    return {path: tensors} if single == path else _sharded(single, tensors)


def write_checkpoint(path: Path, tensors: Mapping[str, LazyTensor], framework: str | None = None) -> None:
    """`framework` is the one that will load it, if known. A failure leaves no file."""
    files = shards_of(path, tensors)
    metadata = {"format": _FORMAT_MARKS[framework]} if framework in _FORMAT_MARKS else {}
    with ExitStack() as drafts:
        if path not in files:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
                "weight_map": {key: shard.name for shard, held in files.items() for key in held},
            }
            drafts.enter_context(replacing(path)).write_text(json.dumps(index, indent=2))
        for shard, held in files.items():
            with drafts.enter_context(replacing(shard)).open("wb") as file:
                if shard.suffix == ".safetensors":
                    file.writelines(safetensors.streamed(held, metadata))
                elif shard.suffix == ".pdparams":
                    _write_paddle(file, held)
                else:
                    torch_files.write_archive(file, held)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OnnxdiffError, MemoryError):
        raise
    except OSError as error:
        raise OnnxdiffError(f"Cannot read {path}: {error.strerror}.") from error
    except Refused as error:
        raise OnnxdiffError(f"Cannot read {path}: {printable(str(error))}.") from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise OnnxdiffError(f"Cannot read {path}: it is cut short or damaged ({short_reason(error)}).") from error


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(64)
        file.seek(0)
        if start.startswith(b"PK\x03\x04"):
            return torch_files.load_archive(file)
        if start[8:9] == b"{" and start[5:8] == bytes(3):
            return safetensors.lazy_tensors(path)
        if start.startswith(b"version https://git-lfs"):
            raise Refused("it is only a Git LFS pointer. Fetch the file with git lfs pull")
        if not start.startswith(pickle.PROTO):
            raise Refused("it is not a file of safetensors, torch.save or paddle.save" if start else "it is empty")
        loaded = Unpickler(file).load()
        if loaded == torch_files.LEGACY_MAGIC:
            return torch_files.load_legacy(file)
    if isinstance(loaded, dict):
        loaded.pop("StructuredToParameterName@@", None)
        for key, info in loaded.pop(_PADDLE_SLICES, {}).items():
            loaded[key] = _joined(
                [cast(LazyTensor, _lazy(loaded.pop(part), path)) for part in info["slices"]], tuple(info["OriginShape"])
            )
    return loaded


def _joined(parts: list[LazyTensor], shape: tuple[int, ...]) -> LazyTensor:
    return LazyTensor(shape, parts[0].dtype, lambda: np.concatenate([part.read() for part in parts]).reshape(shape))


def _lazy(item: Any, path: Path) -> LazyTensor | None:
    if not isinstance(item, PickledTensor | LazyTensor):
        return None
    tensor = item if isinstance(item, LazyTensor) else item.lazy()
    # Paddle has no uint16, and pickles its bfloat16 as a NumPy array of that.
    spelled = tensor.dtype == np.uint16 and isinstance(item, PickledArray)
    dtype = np.dtype(ml_dtypes.bfloat16) if spelled else tensor.dtype

    def read() -> np.ndarray:
        with _reading(path):
            return tensor.read().view(dtype)

    return replace(tensor, dtype=dtype, read=read)


def _shards(index: Path) -> dict[str, LazyTensor]:
    match json.loads(index.read_bytes()):
        case {"weight_map": dict(homes)} if homes:
            if any(Path(name).name != name or name.endswith(".json") for name in homes.values()):
                raise Refused("it names a shard that is no checkpoint in its own folder")
            shards = {name: _tensors(index.with_name(name)) for name in set(homes.values())}
            if lost := [key for key, name in homes.items() if key not in shards[name]]:
                raise Refused(f"its shard {homes[lost[0]]} does not hold {lost[0]}")
            return {key: shards[name][key] for key, name in homes.items()}
    raise Refused("it has no weight_map, as an index of shards does")


def _sharded(single: Path, tensors: Mapping[str, LazyTensor]) -> dict[Path, Mapping[str, LazyTensor]]:
    shards: list[dict[str, LazyTensor]] = []
    room = -1
    for key, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append({})
            room = _SHARD_BYTES
        shards[-1][key] = tensor
        room -= tensor.nbytes
    return {single.with_stem(f"{single.stem}-{n:05}-of-{len(shards):05}"): held for n, held in enumerate(shards, 1)}


def _write_paddle(file: IO[bytes], tensors: Mapping[str, LazyTensor]) -> None:
    """A pickled dict of arrays. The pickler would hold them all, so the opcodes around their data are written here."""
    empty = tupled(named("numpy", "ndarray"), pushed((0,)), pickle.SHORT_BINBYTES + b"\x01b")
    file.write(pickle.PROTO + b"\x04" + pickle.EMPTY_DICT)
    for key, tensor in tensors.items():
        dtype = np.dtype(np.uint16) if tensor.dtype == ml_dtypes.bfloat16 else tensor.dtype
        if tensor.dtype.name.startswith(("float8", "uint16")):
            raise OnnxdiffError(f"A .pdparams file cannot hold {key}, which is {dtype}. Write .safetensors instead.")
        file.write(pushed(key) + named("numpy.core.multiarray", "_reconstruct") + empty + pickle.REDUCE + pickle.MARK)
        file.write(b"".join(map(pushed, (1, tensor.shape, dtype, False))))
        file.write(pickle.BINBYTES8 + tensor.nbytes.to_bytes(8, "little"))
        file.writelines(tensor.chunks())
        file.write(pickle.TUPLE + pickle.BUILD + pickle.SETITEM)
    file.write(pickle.STOP)
