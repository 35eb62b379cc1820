from itertools import permutations

import pytest

from onnxdiff.commands.acceptance.policy import read_policy
from onnxdiff.commands.skeleton import report_of
from onnxdiff.core.claims import CALLS, GRADIENTS, MODEL_GRADIENTS, Agrees, Claim, Differs, Witness
from onnxdiff.core.mode import Mode
from onnxdiff.core.report import Finding, RegionResult
from onnxdiff.core.result import Result, observed
from onnxdiff.verify.verdict import expected, observations, verdict_of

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
        assert verdict_of(result) == verdict and [entry.doubt for entry in observations(result)] == ["it crashed"]


def test_a_later_phase_marks_earlier_regions_or_brings_its_own():
    first = Result(regions=(REGION, REGION))
    marked = report_of(first + observed(CALLS, [FAULT]) + Result(unjudged={1: "why"}))
    assert [(x.result, x.reason) for x in marked.regions] == [("definition", None), ("not judged", "why")]
    assert (first + (Result(regions=(REGION,)) + observed(CALLS, [FAULT]))).findings[0].region == 2


def test_a_claim_differs_with_no_finding_and_no_option_waives_it():
    result = Result((Claim((CALLS,), Differs(Witness())),))
    assert verdict_of(read_policy(["unexplained"], None).apply(result)) == "mismatch"
    assert [finding.cause for finding in result.findings] == ["unexplained"]


def test_a_diagnosis_changes_no_status():
    claims = (Claim((CALLS,), Differs(Witness())), Claim((CALLS,), Agrees("equal", Witness())))
    result = Result(claims).diagnosed(dict.fromkeys(claims, FAULT))
    assert [type(claim.status) for claim in result.claims] == [Differs, Agrees]
    assert (len(result.findings), len(result.all_notes)) == (1, 1)
