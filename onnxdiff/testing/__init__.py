"""Comparisons as tests. pytest loads this package in every project, so importing it loads nothing heavy."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxdiff.report.model import Report

__all__ = ["assert_match"]

_FAILURES = {
    "mismatch": "onnxdiff found a mismatch.",
    "inconclusive": "onnxdiff is inconclusive: it found nothing, but could not judge a part. That is no match.",
}


def assert_match(a: Any, b: Any, inputs: Any = (), **options: Any) -> "Report":
    """Compare two models, and raise `AssertionError` with the readable report unless they match.

    >>> assert_match(paddle_model, torch_model, x, sync_weights=True)

    The arguments are those of `onnxdiff.compare`. An inconclusive run fails too.
    """
    __tracebackhide__ = True
    from onnxdiff.commands.api import compare  # It needs NumPy and onnx.

    report = compare(a, b, inputs, **options)
    if report.verdict != "match":
        raise AssertionError(f"{_FAILURES[report.verdict]}\n\n{report}")
    return report
