import pickle

import ml_dtypes
import numpy as np
import pytest

from onnxdiff.core.arrays import same_bits
from onnxdiff.recording.store import TensorWriter, whereabouts

ARRAYS = [
    np.zeros((0, 3), np.float32),
    np.array(2.5),
    np.array([True, False, True]),
    np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3),
    np.array([1 + 2j, np.nan]),
    np.arange(12).reshape(3, 4).T[::2],
    np.broadcast_to(np.float16(3), (2, 2)),
]


def write_arrays(path, arrays):
    writer = TensorWriter(path)
    for position, array in enumerate(arrays):
        writer.add(str(position), array)
    return writer.tensors


def read_arrays(stored):
    return tuple(stored.values())


def test_a_contiguous_view_knows_its_place_in_the_file(tmp_path):
    view = write_arrays(tmp_path / "arrays", [np.ones(3), np.arange(12.0).reshape(3, 4)])["1"][1:]
    path, slot = whereabouts(view)
    assert path.read_bytes()[slot.offset :][: view.nbytes] == view.tobytes()
    assert whereabouts(view.T) is None and whereabouts(view.copy()) is None


def test_arrays_come_back_unchanged_and_read_only(tmp_path):
    stored = pickle.loads(pickle.dumps(write_arrays(tmp_path / "arrays", ARRAYS)))
    for written, read in zip(ARRAYS, read_arrays(stored), strict=True):
        assert (read.shape, read.dtype, read.tobytes()) == (written.shape, written.dtype, written.tobytes())
        assert not read.flags.writeable


def test_a_pickle_holds_no_data(tmp_path):
    stored = write_arrays(tmp_path / "arrays", [np.ones(100_000)])
    assert stored["0"].sum() == 100_000
    assert len(pickle.dumps(stored)) < 1000


def test_writing_a_path_again_leaves_earlier_readers_their_data(tmp_path):
    (first,) = read_arrays(write_arrays(tmp_path / "arrays", [np.ones(10_000)]))
    write_arrays(tmp_path / "arrays", [np.zeros(1)])
    assert first.sum() == 10_000


@pytest.mark.parametrize(
    ("first", "second", "same"), [(np.nan, np.nan, True), (0.0, -0.0, False), (1.0, [1.0], False), (0.0, 0, False)]
)
def test_same_bits(first, second, same):
    assert same_bits(np.array(first), np.array(second)) is same
