"""A draft of the report to a framework's or an exporter's maintainers."""

import platform
import re
import textwrap
from collections.abc import Mapping

import numpy as np
import onnx

from onnxdiff.core.report import Finding
from onnxdiff.core.text import printable
from onnxdiff.reproducers.body import Body
from onnxdiff.reproducers.literals import WIDTH
from onnxdiff.reproducers.measuring import Measurement
from onnxdiff.reproducers.scene import ScriptSide
from onnxdiff.reproducers.script import DATA, SCRIPT, Draft, function, storable

BUG_REPORT = "bug_report.md"
_MOST_ROWS = 8
_MOST_PASTED = 200
"""Elements. A report with no more than these needs no attached file."""


def bug_report(finding: Finding, draft: Draft, measurement: Measurement) -> str | None:
    """With the values that the script gave. None where no framework is to blame."""
    own, other = ("b", "a") if finding.side == "b" else ("a", "b")
    scripted, place = draft.scripted_sides.get(own), getattr(finding, own)
    if finding.cause not in ("kernel", "exporter") or scripted is None or place is None:
        return None
    if finding.cause == "exporter":
        title = f"The {scripted.syntax.exporter} export of `{place.op}` computes something else"
        actual, expected = other, own
    else:
        title = f"`{place.op}` gives a wrong {'gradient' if scripted.backward else 'result'}"
        actual, expected = own, other
    sources = [printable(draft.names[side == "b"]) for side in (expected, actual)]
    parts = [
        f"# {printable(title)}",
        "## How to reproduce it",
        *_steps(scripted, draft.arrays),
        "## Expected and actual values",
        "Expected: {}. Actual: {}. {}".format(*sources, draft.remark if scripted.backward else "").rstrip(),
        _values(measurement, getattr(measurement, expected), getattr(measurement, actual)),
    ]
    if finding.cause == "exporter" and (fragment := scripted.steps[-1].call.fragment):
        parts += ["## The exported nodes", _fenced("\n".join(map(_node, fragment.model.graph.node)))]
    environments = [each.side.capture.environment for each in draft.scripted_sides.values()]
    machine = {"Python": platform.python_version(), "NumPy": np.__version__, "platform": platform.platform()}
    machine |= {"onnx": onnx.__version__} if finding.cause == "exporter" else {}
    parts += ["## Versions", _fenced("\n\n".join(map(_settings, [*environments, machine])))]
    return "\n\n".join(parts) + "\n"


def _steps(scripted: ScriptSide, arrays: Mapping[str, np.ndarray]) -> list[str]:
    code = function("run()", Body(scripted, arrays).text())
    used = {name: storable(arrays[name]) for name in re.findall(r'data\["(\w+)"\]', code)}
    if sum(array.size for array in used.values()) > _MOST_PASTED:
        described = "\n".join(_described(name, array) for name, array in used.items())
        attached = f"Put the attached `{SCRIPT}` and `{DATA}` into one folder and run `python {SCRIPT}`."
        return [f"{attached} The calls in question:", _fenced(code, "python"), _fenced(described)]
    data = "".join(f'    "{name}": {_written_out(array)},\n' for name, array in used.items())
    whole = f"import numpy as np\nimport {scripted.framework}\n\ndata = {{\n{data}}}\n\n\n{code}\n\n\nprint(run())"
    return [_fenced(whole, "python"), f"The attached `{SCRIPT}`, with `{DATA}` beside it, also checks the result."]


def _written_out(array: np.ndarray) -> str:
    """NumPy prints each number with the fewest digits that give it back in its own dtype."""
    numbers = [re.sub(r"^-?(nan|inf)$", r'float("\g<0>")', str(each)) for each in array.flat]
    if array.dtype.kind == "c":
        numbers = [f'complex("{each}")' for each in numbers]
    values = textwrap.fill(", ".join(numbers), WIDTH - 32, subsequent_indent=" " * 8, break_on_hyphens=False)
    return f'np.array([{values}], "{array.dtype}").reshape({list(array.shape)})'


def _described(name: str, array: np.ndarray) -> str:
    extent = f", from {array.min()!s} to {array.max()!s}" if array.size else ""
    return f"{name}: {array.dtype} of shape {list(array.shape)}{extent}"


def _node(node: onnx.NodeProto) -> str:
    plain = [each for each in node.attribute if each.type not in (each.TENSOR, each.GRAPH)]
    return printable(f"{node.op_type}({', '.join(str(onnx.helper.printable_attribute(each)) for each in plain)})")


def _values(measurement: Measurement, expected: np.ndarray, actual: np.ndarray) -> str:
    if not measurement.comparable:
        return f"The result has the shape {list(actual.shape)}, where {list(expected.shape)} is expected."
    gaps, tolerance = measurement.gaps, np.broadcast_to(measurement.tolerance, actual.shape)
    wrong = np.argwhere(gaps > tolerance).tolist()
    lines = [f"{len(wrong)} of {gaps.size} elements are wrong. The worst:", ""]
    lines += ["| Element | Expected | Actual | Rounding explains at most |", "|---|---|---|---|"]
    for at in sorted(map(tuple, wrong), key=lambda at: -gaps[at])[:_MOST_ROWS]:
        numbers = f"{expected[at].item():.9g} | {actual[at].item():.9g} | {tolerance[at]:.2g}"
        lines.append(f"| {list(at)} | {numbers} |")
    return "\n".join(lines)


def _settings(environment: Mapping[str, str]) -> str:
    return "\n".join(printable(f"{name}: {value}") for name, value in environment.items())


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
