"""A slice of the mutation benchmark, on the block networks and the smallest examples."""

import pytest
from mutation.trials import trial


@pytest.mark.parametrize("seed", range(12))
def test_a_mutant_gets_the_right_verdict_and_place(seed):
    row = trial(seed)
    assert row["outcome"] == "right", "\n".join(map(str, row.values()))
