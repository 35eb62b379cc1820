from itertools import permutations

import pytest

from onnxdiff.core.mode import Mode
from onnxdiff.core.report import Finding, RegionResult
from onnxdiff.core.result import CALLS, GRADIENTS, MODEL_GRADIENTS, Result, expected, observed, verdict_of

FAULT = Finding("definition", "It differs.", region=0)
REGION = RegionResult((), (), "rounding")


def test_doing_nothing_is_no_match():
    assert verdict_of(Result()) == "inconclusive"


def test_a_phase_that_was_asked_for_must_settle_its_entries():
    result = expected(Mode(backward=True)) + observed(CALLS) + observed(GRADIENTS)
    assert verdict_of(result) == "inconclusive"
    assert verdict_of(result + observed(MODEL_GRADIENTS)) == "match"


@pytest.mark.parametrize(("found", "verdict"), [((), "inconclusive"), ((FAULT,), "mismatch")])
def test_agreement_never_overwrites_a_doubt_or_a_finding(found, verdict):
    parts = observed(CALLS), observed(CALLS, doubt="it crashed"), observed(CALLS, found)
    for order in permutations(parts):
        result = sum(order, Result())
        assert verdict_of(result) == verdict and [entry.doubt for entry in result.observations] == ["it crashed"]


def test_a_later_phase_marks_earlier_regions_or_brings_its_own():
    first = Result(regions=(REGION, REGION))
    marked = first + Result(findings=(FAULT,), unjudged={1: "why"})
    assert [(x.result, x.reason) for x in marked.regions] == [("definition", None), ("not judged", "why")]
    assert (first + Result(findings=(FAULT,), regions=(REGION,))).findings[0].region == 2
