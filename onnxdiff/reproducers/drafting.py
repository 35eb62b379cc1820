"""Turn a scene into a draft."""

import difflib
import textwrap
from collections.abc import Iterable

from onnxdiff.core.report import Finding
from onnxdiff.errors import NotEvaluable
from onnxdiff.reproducers.body import Body
from onnxdiff.reproducers.measuring import Measurement
from onnxdiff.reproducers.scene import NoReproducer, Scene, ScriptSide, Stored
from onnxdiff.reproducers.script import STORED_TOLERANCE, Draft, function
from onnxdiff.reproducers.shrinking import shrunk

MENDED = "# mended: "


def first_that_shows(finding: Finding, candidates: Iterable[Scene], attempts: int) -> Draft:
    reason = "one run of its calls alone shows no difference beyond rounding"
    for candidate in candidates:
        try:
            if found := shrunk(candidate, attempts):
                return _drafted(finding, *found)
        except NotEvaluable as error:
            reason = str(error)
    raise NoReproducer(reason)


def _drafted(finding: Finding, scene: Scene, measurement: Measurement) -> Draft:
    sides, arrangement = {"a": scene.a, "b": scene.b}, scene.arrangement
    stored = {f"result_{name}": side.result.value for name, side in sides.items() if isinstance(side, Stored)}
    names, remark = (scene.a.name, scene.b.name), ""
    if finding.cause == "exporter" and (export := scene.scripted_sides[0].syntax.own_export):
        functions, names = _exporting(scene, *export), (names[0], "its ONNX export")
    else:
        functions = tuple(function(f"run_{name}()", _body(scene, name)) for name in sides)
        remark = "One side's result is stored, so only a change to the other side shows here." if stored else ""
    if finding.phase != "forward":
        remark = f"Both sides give {'a gradient' if scene.scripted_sides[0].backward else 'a buffer, after the call'}."
    moved = arrangement.source(measurement.own_shape_b) if arrangement else ""
    return Draft(
        names,
        [scripted.framework for scripted in scene.scripted_sides],
        functions,
        {**scene.arrays, **stored},
        measurement,
        f"a, b = run_a(), run_b(){moved}\n{STORED_TOLERANCE}",
        remark,
        {name: side for name, side in sides.items() if isinstance(side, ScriptSide)},
    )


def _body(scene: Scene, name: str) -> str:
    """With the known repair as a comment below each line that it changes."""
    side = getattr(scene, name)
    if isinstance(side, Stored):
        return f'return data["result_{name}"]'
    lines = Body(side, scene.arrays).text().split("\n")
    if scene.mended and isinstance(repaired := getattr(scene.mended, name), ScriptSide):
        mended = Body(repaired, scene.arrays).text().split("\n")
        changes = [each for each in difflib.SequenceMatcher(None, lines, mended).get_opcodes() if each[0] != "equal"]
        if all(end - start == stop - first for _, start, end, first, stop in changes):
            lines = [old if old == new else f"{old}\n{_commented(new)}" for old, new in zip(lines, mended, strict=True)]
    return "\n".join(lines)


def _commented(line: str) -> str:
    code = line.lstrip()
    return line.removesuffix(code) + MENDED + code


def _exporting(scene: Scene, base: str, export: str) -> tuple[str, ...]:
    """The framework runs its own export, so this script also tells when a later release has mended it."""
    body = Body(scene.scripted_sides[0], scene.arrays)
    forward = function(
        f"forward({', '.join(['self', *body.loads])})", "\n".join([*body.calls, f"return {body.result}"])
    )
    loads = [*body.opening, *body.loads.values(), f"return ({', '.join(body.loads)}{',' * (len(body.loads) == 1)})"]
    return (
        f"class Calls({base}):\n{textwrap.indent(forward, '    ')}",
        function("inputs()", "\n".join(loads)),
        function("run_a()", "return Calls()(*inputs()).cpu().numpy()"),
        function("run_b()", export),
    )
