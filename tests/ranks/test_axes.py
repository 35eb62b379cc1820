import pytest

from onnxdiff.ranks.axes import _reshaped
from onnxdiff.ranks.placement import Shard


@pytest.mark.parametrize(
    ("axis", "before", "after", "expected"),
    [
        pytest.param(2, (8, 5, 16), (8, 5, 2, 8), Shard(2), id="features-into-heads"),
        pytest.param(2, (8, 5, 1, 8), (8, 5, 8), Shard(2), id="one-head-into-features"),
        pytest.param(1, (8, 1, 5, 4), (8, 5, 4), Shard(0, 8), id="one-head-into-the-batch"),
        pytest.param(1, (8, 1, 2, 5, 4), (8, 2, 5, 4), Shard(1), id="one-shared-head-into-its-repeats"),
        pytest.param(1, (5, 4, 3), (20, 3), Shard(0, 5), id="batch-behind-time"),
        pytest.param(1, (5, 4), (4, 5), "lost", id="across-the-pieces"),
    ],
)
def test_a_sharded_axis_is_followed_through_a_reshape(axis, before, after, expected):
    assert _reshaped(Shard(axis), before, after) == expected
