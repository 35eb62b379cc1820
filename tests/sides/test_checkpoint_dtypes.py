"""What a checkpoint's dtypes may be."""

import numpy as np
import pytest
import torch

import onnxdiff


def test_integers_do_not_load_into_a_frozen_float_weight(tmp_path):
    a, b = (torch.nn.Linear(3, 2, bias=False).requires_grad_(False) for _ in range(2))
    torch.save({"weight": torch.ones(2, 3, dtype=torch.int8)}, tmp_path / "b.pt")
    with pytest.raises(onnxdiff.OnnxdiffError, match="holds weight as int8"):
        onnxdiff.compare(a, b, np.ones((4, 3), "float32"), weights_b=tmp_path / "b.pt", sync_weights=True)
