"""A slice of the mutation benchmark, on the block networks and the smallest examples."""

import pytest
from mutation.trials import trial


# After the first ones: a threshold behind a faint change, an extra call with two readers, and two before an LSTM.
@pytest.mark.parametrize("seed", [*range(8), 89, 283, 181, 331])
def test_a_mutant_gets_the_right_verdict_and_place(seed):
    row = trial(seed)
    assert row["outcome"] == "right", "\n".join(map(str, row.values()))
