import os
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.numpy

import onnxdiff
from onnxdiff import OnnxdiffError
from onnxdiff.storage.logs import is_log, read_recorded

X = np.random.default_rng(0).standard_normal((4, 50), dtype="float32")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="log.npy"):
        np.save(tmp_path / name, content)
        return tmp_path / name

    return save


def test_a_log_is_read_as_numpy_reads_it(saved):
    inner = OrderedDict(loss=np.float32(0.25), step=3)
    arrays = read_recorded(saved({"logits": np.asfortranarray(X), "big": X.astype(">f8"), "训练": inner}))
    assert list(arrays) == ["logits", "big", "训练.loss", "训练.step"]
    for found, wanted in zip(arrays.values(), [X, X, 0.25, 3], strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_plain_files_are_no_logs(saved, tmp_path):
    np.savez(tmp_path / "y.npz", logits=X)
    safetensors.numpy.save_file({"logits": X}, tmp_path / "y.safetensors")
    for path in [saved(X, "lr=1.npy"), tmp_path / "y.npz", tmp_path / "y.safetensors"]:
        assert not is_log(path)
        np.testing.assert_array_equal(*read_recorded(path).values(), X)
    assert is_log(saved({"x": X})) and not is_log(tmp_path) and not is_log(tmp_path / "missing")


def test_nothing_in_a_log_is_run(saved, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(OnnxdiffError, match="mkdir"):
        read_recorded(saved({"x": MakesFolder()}))
    assert not (tmp_path / "made").exists()


def test_what_is_no_dict_of_numbers_is_refused(saved):
    endless = {}
    endless["again"] = endless
    for content in [{"x": np.array([None])}, {"x": "text"}, {}, endless, None]:
        with pytest.raises(OnnxdiffError, match="Cannot read the log"):
            read_recorded(saved(content))
    path = saved({"x": X})
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(OnnxdiffError, match="Cannot read the log"):
        read_recorded(path)


@pytest.mark.parametrize(
    ("other", "verdict", "words"),
    [
        ({"y": np.nextafter(X, 9)}, "match", "onnxdiff capture"),
        ({"y": X * 1.001}, "inconclusive", "y differs by up to 0.001 of its scale"),
        ({"y": X * 2}, "mismatch", "0.5 in RMS"),
        ({"y": X.T}, "mismatch", "[4, 50] in a and [50, 4] in b"),
        ({"y": X, "z": X}, "mismatch", "Only side b logs z"),
        ({"y": np.where(X > 2, np.nan, X)}, "mismatch", "NaN or Inf on one side"),
    ],
)
def test_two_logs(saved, other, verdict, words):
    report = onnxdiff.compare(saved({"y": X}, "a.npy"), saved(other, "b.npy"))
    assert report.verdict == verdict and words in str(report)


def test_a_huge_value_hides_nothing(saved):
    a, b = (np.append(x, np.float32(-1e9)) for x in (X, X + 1))
    assert onnxdiff.compare(saved({"y": a}, "a.npy"), saved({"y": b}, "b.npy")).verdict != "match"
