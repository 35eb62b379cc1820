"""On a GPU each `to_array` copies a whole tensor to the host. Here it copies too, and the bytes are counted."""

import ctypes

import numpy as np
import pytest
import torch
from kits import TORCH, weight
from torch_models import opened

import onnxdiff
from onnxdiff.core import views
from onnxdiff.recording import in_place
from onnxdiff_torch.adapter import TorchConverter

WIDTH = 16
IDS = np.arange(8)[None]


@pytest.fixture
def copies_of_table(monkeypatch):
    """Runs a function, and gives how often it moved a table of this many rows. A block holds 64 rows."""
    monkeypatch.setattr(in_place, "MOST_COPIED", 0)
    monkeypatch.setattr(in_place, "SMALLEST_LEFT", 4096)
    monkeypatch.setattr(views, "_BLOCK_BYTES", 64 * WIDTH * 4)
    own, sizes = TorchConverter.to_array, []

    def copying(converter, tensor):
        sizes.append(tensor.numel())
        return own(tensor).copy()

    def count(run, rows):
        sizes.clear()
        run()
        return sizes.count(rows * WIDTH)

    monkeypatch.setattr(TorchConverter, "to_array", copying)
    return count


def model(rows, seed="", kernels=0):
    def run(s, ids):
        x = TORCH.F.embedding(ids, s.table)
        for _ in range(kernels):
            x, before = torch.empty_like(x), x
            ctypes.memmove(x.data_ptr(), before.data_ptr(), x.nbytes)
        return x

    return TORCH.block(run, table=weight(f"table{seed}", rows, WIDTH))


def test_syncing_copies_a_table_as_often_whatever_its_size(copies_of_table):
    def sync(rows):
        a, b = model(rows, "other"), model(rows)
        assert onnxdiff.compare(a, b, IDS, sync_weights=True).verdict == "match"
        assert torch.equal(a.table, b.table)

    small, large = (copies_of_table(lambda rows=rows: sync(rows), rows) for rows in (128, 2048))
    assert 0 < small == large


def test_hidden_calls_copy_a_table_as_often_whatever_their_number(copies_of_table, no_export):
    def record(kernels):
        with opened(model(128, kernels=kernels), IDS) as (_, evaluator):
            assert sum(call.place.op == "custom kernel" for call in evaluator.capture.calls) == kernels

    few, many = (copies_of_table(lambda kernels=kernels: record(kernels), 128) for kernels in (1, 6))
    assert 0 < few == many


def test_a_weight_is_read_anew_after_it_was_written(copies_of_table, no_export):
    with opened(model(128), IDS) as (side, evaluator):
        doubled = evaluator.capture.tensors["table"] * 2
        side.load_rows("table", 0, doubled)
        np.testing.assert_array_equal(evaluator.capture.tensors["table"], doubled)
