import pytest
from networks import draw, mistake, run


@pytest.mark.parametrize("seed", range(16))
def test_no_false_alarm_no_miss_and_no_wrong_place(seed):
    pair = draw(seed)
    report = run(pair)
    assert mistake(pair, report) is None, f"{pair}\n{report}"
