"""The sizes and gaps of whole tensors."""

import numpy as np
import pytest

from onnxdiff.core.arrays import relative_gap, rms

X = np.random.default_rng(0).standard_normal((300, 200)).astype("float32")


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1.0, 1e30])
@pytest.mark.parametrize("odd", [0.0, np.nan, np.inf])
def test_float32_measures_as_float64_does(scale, odd):
    a, b = X * np.float32(scale), (X + np.float32(0.01) * X[::-1]) * np.float32(scale)
    a[-1, -1] = b[-1, -1] = odd
    assert rms(a.T) == pytest.approx(rms(a.astype("float64")), rel=1e-12, abs=0)
    assert relative_gap(a, b) == pytest.approx(relative_gap(a.astype("float64"), b.astype("float64")), rel=1e-6, abs=0)


def test_nan_on_one_side_is_infinitely_far():
    assert relative_gap(X, np.where(X.max() == X, np.float32("nan"), X)) == np.inf
