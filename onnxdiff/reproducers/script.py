"""The text of `reproduce.py`."""

import re
import textwrap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from string import Template

import numpy as np

from onnxdiff.core.place import short_location
from onnxdiff.core.report import Finding
from onnxdiff.reproducers.literals import comment, literal
from onnxdiff.reproducers.measuring import Measurement
from onnxdiff.reproducers.scene import ScriptSide

SCRIPT, DATA = "reproduce.py", "data.npz"
STORED_TOLERANCE = 'tolerance = data["tolerance"]  # The most that rounding can explain, for each element.'

_TEMPLATE = Template("""\
# A reproducer written by onnxdiff.
# It exits with 1 while the difference is there, with 0 once it is gone, and with 2 if it cannot run.
#
$summary

import sys
from pathlib import Path

sys.excepthook = lambda *error: sys.__excepthook__(*error) or sys.exit(2)

import numpy as np
$imports

data = dict(np.load(Path(__file__).with_name("$data")))


$functions


$evaluation

np.set_printoptions(threshold=100, edgeitems=2)
print($name_a, a.shape, f"\\n{a}")
print($name_b, b.shape, f"\\n{b}")
if a.shape != b.shape:
    sys.exit("The shapes differ.")
wrong = ~np.isclose(a, b, rtol=0, atol=tolerance, equal_nan=True)
if wrong.any():
    at = tuple(np.argwhere(wrong)[0].tolist())
    sys.exit(f"{wrong.sum()} of {a.size} elements differ. The first, at {at}, is {a[at]!s} against {b[at]!s}.")
print("The results agree.")
""")


@dataclass(frozen=True)
class Draft:
    """A reproducer that has not been run yet."""

    names: tuple[str, str]
    frameworks: Collection[str]
    functions: tuple[str, ...]
    arrays: Mapping[str, np.ndarray]
    expected: Measurement | None
    """What the live sides gave, which the script must give too. None where only the script computes it."""
    evaluation: str = f"a, b = run_a(), run_b()\n{STORED_TOLERANCE}"
    """Statements that set `a`, `b` and `tolerance`."""
    remark: str = ""
    scripted_sides: Mapping[str, ScriptSide] = field(default_factory=dict)
    """By side, for the bug report."""

    def script(self, finding: Finding) -> str:
        places = {"a": finding.a, "b": finding.b}
        lines = [f"{finding.cause}: {finding.message}"]
        lines += [f"{side}: {short_location(at)}  {at.module}".rstrip() for side, at in places.items() if at]
        lines += [f"Fix: {finding.fix}" if finding.fix else "", self.remark]
        return _TEMPLATE.substitute(
            summary="\n".join(each for line in lines for each in comment(line)),
            imports="\n".join(f"import {name}" for name in sorted(set(self.frameworks))),
            data=DATA,
            functions="\n\n\n".join(self.functions),
            evaluation=self.evaluation,
            name_a=literal(f"a: {self.names[0]}"),
            name_b=literal(f"b: {self.names[1]}"),
        )

    def data(self) -> dict[str, np.ndarray]:
        """The arrays that the script names."""
        arrays = {**self.arrays}
        if self.expected:
            arrays["tolerance"] = np.nan_to_num(self.expected.tolerance)
        used = re.findall(r'data\["(\w+)"\]', "\n".join([*self.functions, self.evaluation]))
        return {name: storable(array) for name, array in arrays.items() if name in used}


def function(signature: str, body: str) -> str:
    return f"def {signature}:\n{textwrap.indent(body, '    ')}"


def storable(array: np.ndarray) -> np.ndarray:
    """An .npz file knows no bfloat16 or float8, and float32 holds all their values."""
    return np.asarray(array, np.float32 if array.dtype.isbuiltin == 2 else None, order="C")
