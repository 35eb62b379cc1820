"""The text of `reproduce.py`, and the arrays that it reads."""

import textwrap
from string import Template

import numpy as np

from onnxdiff.judge.definitions import location
from onnxdiff.report.model import Finding
from onnxdiff.reproducers.body import body, storable
from onnxdiff.reproducers.dialects import DIALECTS
from onnxdiff.reproducers.experiment import Experiment, Stored, Track
from onnxdiff.reproducers.literals import comment, literal
from onnxdiff.reproducers.measuring import Measurement

SCRIPT, DATA = "reproduce.py", "data.npz"
SIGNATURE = "# A reproducer written by onnxdiff."

_TEMPLATE = Template("""\
$signature
# It exits with 1 while the difference is there, with 0 once it is gone, and with 2 if it cannot run.
#
$summary

import sys
import traceback
from pathlib import Path

try:
    import numpy as np
$imports
except Exception:
    traceback.print_exc()
    sys.exit(2)


def run_a(data):
$a


def run_b(data):
$b


def results():
    with np.load(Path(__file__).with_name("$data")) as file:
        data = dict(file)
    # The tolerance is the most that rounding can explain, for each element.
    return run_a(data), run_b(data)$arrangement, data["tolerance"]


def main():
    a, b, tolerance = results()
    for name, result in (($name_a, a), ($name_b, b)):
        print(f"{name}, shape {list(result.shape)}:", np.array2string(result, threshold=200), sep="\\n")
    if a.shape != b.shape:
        print("The shapes differ.")
        return 1
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(np.abs(a * 1.0 - b * 1.0), nan=np.inf, posinf=np.inf)
        wrong = (a != b) & ((a == a) | (b == b)) & (gap > tolerance)
    if not wrong.any():
        print("The results agree to rounding.")
        return 0
    worst = np.unravel_index(np.where(wrong, gap, -1).argmax(), a.shape)
    print(f"{wrong.sum()} of {a.size} elements differ. At {list(map(int, worst))}: {a[worst]!s} against {b[worst]!s}.")
    return 1


if __name__ == "__main__":
    try:
        status = main()
    except Exception:
        traceback.print_exc()
        status = 2
    sys.exit(status)
""")


def script(finding: Finding, experiment: Experiment, measurement: Measurement) -> str:
    sides = {"a": experiment.a, "b": experiment.b}
    arrangement = experiment.arrangement
    return _TEMPLATE.substitute(
        {side: textwrap.indent(_body(side, each, experiment), "    ") for side, each in sides.items()},
        signature=SIGNATURE,
        summary="\n".join(_summary(finding, experiment)),
        imports="\n".join(sorted({f"    import {track.framework}" for track in experiment.tracks})),
        data=DATA,
        arrangement=arrangement.source(measurement.own_shape_b) if arrangement else "",
        name_a=literal(f"a: {side_name(experiment.a)}"),
        name_b=literal(f"b: {side_name(experiment.b)}"),
    )


def script_data(experiment: Experiment, measurement: Measurement) -> dict[str, np.ndarray]:
    sides = {"stored_a": experiment.a, "stored_b": experiment.b}
    stored = {name: side.result.value for name, side in sides.items() if isinstance(side, Stored)}
    arrays = {**experiment.arrays, **stored, "tolerance": measurement.tolerance}
    return {name: storable(np.asarray(array)) for name, array in arrays.items()}


def side_name(side: Track | Stored) -> str:
    return side.name if isinstance(side, Stored) else DIALECTS[side.framework].title


def _body(name: str, side: Track | Stored, experiment: Experiment) -> str:
    if isinstance(side, Track):
        return body(side, experiment.arrays)
    return "\n".join([*comment(side.name), f'return data["stored_{name}"]'])


def _summary(finding: Finding, experiment: Experiment) -> list[str]:
    places = {"a": finding.a, "b": finding.b}
    lines = [f"{finding.cause}: {finding.message}", *(f"{side}: {location(at)}" for side, at in places.items() if at)]
    lines += [f"Fix: {finding.fix}"] if finding.fix else []
    if finding.phase != "forward":
        lines.append("Both functions return a " + ("gradient." if experiment.tracks[0].backward else "buffer."))
    return [each for line in lines for each in comment(line)]
