"""Whether a mutant differs from its original, by their native outputs in float64, and whether a report agrees."""

from collections.abc import Callable, Sequence

import numpy as np

import onnxdiff

EQUAL, DIFFERENT = 1e-11, 1e-6
"""Float64 gaps, relative to the outputs' size. One between the two is lost in float32, so either verdict is right."""


def gap(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> float:
    return float(max(np.abs(x - y).max() / (np.abs(x).max() or 1) for x, y in zip(before, after, strict=True)))


def truth_of(measured: float) -> str:
    if measured <= EQUAL:
        return "equal"
    return "slight" if measured < DIFFERENT else "different"


def graded(report: onnxdiff.Report, truth: str, names_the_change: Callable[[], bool], most_findings: int = 1) -> str:
    if report.verdict == "inconclusive":
        return "inconclusive"
    if report.verdict == "match":
        return "false match" if truth == "different" else "right"
    if truth == "equal":
        return "false alarm"
    if not names_the_change():
        return "wrong place"
    return "right" if len(report.findings) <= most_findings else "further findings"
