"""What `--sync-weights`, `--random-weights` and `--map` must reach, and what they say where they cannot."""

import numpy as np
from expectations import assert_match, compare, function


def test_a_library_that_overwrites_numpy_bool_ends_nothing(monkeypatch):
    monkeypatch.setattr(np, "bool", bool)
    assert_match(compare(function(lambda kit, x: kit.ops.where(x > 0.1, x, 0.5 * x))))
    assert np.bool is bool
