import pytest
from networks import draw, mistake, run


# In 102 the sides take a variance from different values, and in 184 each packs its weights in another block.
@pytest.mark.parametrize("seed", [*range(16), 102, 184])
def test_no_false_alarm_no_miss_and_no_wrong_place(seed):
    pair = draw(seed)
    report = run(pair)
    assert mistake(pair, report) is None, f"{pair}\n{report}"
