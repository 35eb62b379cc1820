"""A draft of the report to a framework's or an exporter's maintainers."""

import platform
import re
from collections.abc import Mapping

import numpy as np

from onnxdiff.report.escaping import printable
from onnxdiff.report.model import Finding
from onnxdiff.reproducers.body import body
from onnxdiff.reproducers.dialects import DIALECTS
from onnxdiff.reproducers.experiment import Experiment, Track
from onnxdiff.reproducers.measuring import Measurement
from onnxdiff.reproducers.script import DATA, SCRIPT, side_name

BUG_REPORT = "bug_report.md"


def bug_report(finding: Finding, experiment: Experiment, measurement: Measurement) -> str | None:
    """None where no framework is to blame."""
    own, other = ("b", "a") if finding.side == "b" else ("a", "b")
    track, place = getattr(experiment, own), getattr(finding, own)
    if finding.cause not in ("kernel", "exporter") or not isinstance(track, Track) or place is None:
        return None
    dialect = DIALECTS[track.framework]
    if finding.cause == "exporter":
        title, (actual, expected) = (
            f"The {dialect.exporter} export of `{place.op}` computes something else",
            (other, own),
        )
    else:
        what = "gradient" if track.backward else "result"
        title, (actual, expected) = f"`{place.op}` gives a wrong {what}", (own, other)
    parts = [
        f"# {printable(title)}",
        "## What happens",
        _fenced(printable(finding.message)),
        _extent(measurement, actual, expected),
        "## How to reproduce it",
        f"Put the attached `{SCRIPT}` and `{DATA}` into one folder and run `python {SCRIPT}`. The calls in question:",
        _fenced(body(track, experiment.arrays), "python"),
    ]
    for heading, side in (("Expected", expected), ("Actual", actual)):
        values = np.array2string(getattr(measurement, side), threshold=200)
        parts += [f"## {heading}", _fenced(f"{printable(side_name(getattr(experiment, side)))}:\n{values}")]
    environments = [each.side.capture.environment for each in experiment.tracks]
    machine = {"Python": platform.python_version(), "NumPy": np.__version__, "platform": platform.platform()}
    parts += ["## Versions", _fenced("\n\n".join(map(_settings, [*environments, machine])))]
    return "\n\n".join(parts) + "\n"


def _extent(measurement: Measurement, actual: str, expected: str) -> str:
    got, wanted = getattr(measurement, actual), getattr(measurement, expected)
    if not measurement.comparable:
        return f"The result has the shape {list(got.shape)}, where {list(wanted.shape)} is expected."
    gaps = measurement.gaps
    wrong = gaps > measurement.tolerance
    worst = np.unravel_index(np.where(wrong, gaps, -1).argmax(), gaps.shape)
    return (
        f"{wrong.sum()} of {gaps.size} elements are wrong. Element {list(map(int, worst))} is {got[worst].item():.9g}, "
        f"where {wanted[worst].item():.9g} is expected. Rounding explains at most {measurement.tolerance[worst]:.2g}."
    )


def _settings(environment: Mapping[str, str]) -> str:
    return "\n".join(printable(f"{name}: {value}") for name, value in environment.items())


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
