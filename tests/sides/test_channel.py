"""Messages between the engine and a worker."""

import gc
import io
import weakref

import numpy as np

from onnxdiff.recording.store import TensorWriter
from onnxdiff.sides.channel import receive, send, unpack


def test_a_file_stays_mapped_no_longer_than_the_arrays_that_came_from_it(tmp_path):
    writer, pipe = TensorWriter(tmp_path / "run.tensors"), io.BytesIO()
    writer.add("large", np.arange(100_000.0))
    (tmp_path / "arrays").touch()
    send(pipe, [writer.tensors["large"], np.ones(2)], tmp_path / "arrays")
    pipe.seek(0)
    gc.disable()
    try:
        large, small = unpack(receive(pipe))
        assert large[-1] == 99_999 and small.tolist() == [1, 1]
        mapping = weakref.ref(large.base.base.obj)
        del large
        assert mapping() is None
    finally:
        gc.enable()
