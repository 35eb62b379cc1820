"""Checkpoints are held against the frameworks' own readers and writers."""

import errno
import json
import pickle

import ml_dtypes
import numpy as np
import paddle
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from onnxdiff.errors import OnnxdiffError
from onnxdiff.storage import checkpoints
from onnxdiff.storage.checkpoints import open_checkpoint, read_saved, write_checkpoint
from onnxdiff.storage.lazy import LazyTensor

RANDOM = np.random.default_rng(0)
ARRAYS = {
    "large": RANDOM.standard_normal((300, 70)).astype(np.float32),
    "half": RANDOM.standard_normal((5, 3)).astype(ml_dtypes.bfloat16),
    "层.count": np.array(7, np.int64),
    "mask": np.array([True, False, True]),
    "empty": np.zeros((0, 4), np.float16),
}


def to_torch(array):
    half = array.dtype == ml_dtypes.bfloat16
    return torch.tensor(array.astype(np.float32)).bfloat16() if half else torch.tensor(array)


def to_paddle(array):
    return paddle.to_tensor(array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array)


def state(convert):
    return {key: convert(array) for key, array in ARRAYS.items()}


SAVERS = {
    "a.safetensors": lambda path: safetensors.torch.save_file(state(to_torch), path),
    "paddlenlp.safetensors": lambda path: safetensors.numpy.save_file(
        ARRAYS | {"half": ARRAYS["half"].view(np.uint16)}, path, {"format": "np"}
    ),
    "a.pt": lambda path: torch.save(state(to_torch), path),
    "legacy.pth": lambda path: torch.save(state(to_torch), path, _use_new_zipfile_serialization=False),
    "training.ckpt": lambda path: torch.save({"epoch": 3, "model": state(to_torch)}, path),
    "numpy.safetensors": lambda path: safetensors.numpy.save_file(state(lambda x: to_paddle(x).numpy()), path),
    "paddle.ckpt": lambda path: paddle.save(state(to_paddle), str(path)),
    "a.pdparams": lambda path: paddle.save(state(to_paddle), str(path)),
    "old.pdparams": lambda path: paddle.save(state(to_paddle), str(path), protocol=2),
    "nested.pdparams": lambda path: paddle.save({"model": state(to_paddle), "epoch": [1]}, str(path)),
}


def assert_holds_the_arrays(path):
    found = {key.removeprefix("model."): tensor for key, tensor in open_checkpoint(path).items()}
    assert set(found) == set(ARRAYS)
    for key, array in ARRAYS.items():
        assert (found[key].shape, found[key].dtype) == (array.shape, array.dtype)
        np.testing.assert_array_equal(found[key].read(), array, strict=True)


@pytest.mark.parametrize("name", SAVERS)
def test_reads_what_the_frameworks_save_and_refuses_a_cut_file(name, tmp_path):
    SAVERS[name](path := tmp_path / name)
    assert_holds_the_arrays(path)
    whole = path.read_bytes()
    for length in (30, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(OnnxdiffError, match=r"cut short|no safetensors header"):
            open_checkpoint(path)


@pytest.mark.parametrize(
    ("name", "load", "convert"),
    [
        ("a.safetensors", safetensors.torch.load_file, to_torch),
        ("a.pt", lambda path: torch.load(path, weights_only=True, mmap=True), to_torch),
        ("a.pdparams", paddle.load, to_paddle),
    ],
)
def test_the_frameworks_load_what_is_written(name, load, convert, tmp_path):
    write_checkpoint(tmp_path / name, {key: LazyTensor.of(np.array(each, order="F")) for key, each in ARRAYS.items()})
    assert_holds_the_arrays(tmp_path / name)
    loaded = load(str(tmp_path / name))
    for key, expected in state(convert).items():
        assert (loaded[key].dtype, loaded[key].tolist()) == (expected.dtype, expected.tolist())


def test_integers_stay_integers_under_any_name(tmp_path):
    packed = RANDOM.integers(1 << 16, size=100).astype(np.uint16)
    safetensors.numpy.save_file({"w": packed}, tmp_path / "a.safetensors")
    torch.save({"w": torch.tensor(packed)}, tmp_path / "a.pdparams")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(open_checkpoint(path)["w"].read(), packed, strict=True)


@pytest.mark.parametrize(
    ("framework", "metadata"), [("torch", {"format": "pt"}), ("paddle", {"format": "np"}), (None, None)]
)
def test_safetensors_are_marked_for_the_framework_that_loads_them(framework, metadata, tmp_path):
    write_checkpoint(tmp_path / "a.safetensors", state(LazyTensor.of), framework)
    with safetensors.safe_open(tmp_path / "a.safetensors", "np") as file:
        assert file.metadata() == metadata


def test_views_and_nesting_are_kept(tmp_path):
    whole = torch.arange(24.0).reshape(4, 6)
    torch.save((whole.T[1:, ::2], {"p": torch.nn.Parameter(whole), "n": 3}), tmp_path / "x.pt")
    view, rest = read_saved(tmp_path / "x.pt")
    assert (view.tolist(), rest["p"].tolist(), rest["n"]) == (whole.T[1:, ::2].tolist(), whole.tolist(), 3)
    paddle.save(paddle.to_tensor([1, 2]), str(tmp_path / "x.pdtensor"))
    assert read_saved(tmp_path / "x.pdtensor").tolist() == [1, 2]


def test_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SHARD_BYTES", 1000)
    write_checkpoint(index := tmp_path / "model.safetensors.index.json", state(LazyTensor.of))
    assert json.loads(index.read_text())["weight_map"]["half"] == "model-00002-of-00002.safetensors"
    assert_holds_the_arrays(tmp_path)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(OnnxdiffError, match=r"00002-of-00002\.safetensors: No such file"):
        open_checkpoint(index)


def test_no_code_is_run(tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "a.pdparams").write_bytes(pickle.dumps({"w": np.ones(2), "hook": Touching()}))
    torch.save({"w": torch.ones(2), "hook": Touching()}, tmp_path / "a.pt")
    for name in ("a.pdparams", "a.pt"):
        assert list(open_checkpoint(tmp_path / name)) == ["w"]
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("name", ["a.pt", "a.pdparams", "model.safetensors.index.json"])
def test_a_failed_write_leaves_nothing(name, tmp_path, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoints, "_SHARD_BYTES", 1000)
    with pytest.raises(OnnxdiffError, match="No space left"):
        write_checkpoint(tmp_path / name, {**state(LazyTensor.of), "last": LazyTensor((1,), np.dtype("i1"), full)})
    assert not list(tmp_path.iterdir())
