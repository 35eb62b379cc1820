"""`--update-reference`: write the golden run, as a capture or as an `.onnx` file."""

from dataclasses import replace
from pathlib import Path

from onnxdiff.commands.golden import without_loss
from onnxdiff.core.capture import Capture
from onnxdiff.core.files import shown_path
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import Mode
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding
from onnxdiff.errors import OnnxdiffError
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.reference.whole_graph import save_whole_graph
from onnxdiff.storage.schema import RunOptions
from onnxdiff.storage.writing import write_capture


def write_golden(path: Path, side: Evaluator, inputs: Inputs, *, model: str, mode: Mode) -> Finding:
    """Gives the note that tells of it."""
    capture = _portable(side.capture)
    if path.suffix.lower() == ".onnx":
        _write_graph(path, replace(side, capture=without_loss(capture)))
    else:
        options = RunOptions(train=bool(mode.train), backward=bool(mode.backward))
        write_capture(path, capture, side.audits, inputs, model=model, options=options)
    return Finding("unexplained", f"This run is now the reference {shown_path(path)}. It was not compared with one.")


def _portable(capture: Capture) -> Capture:
    """A reference is committed and read on other machines, so it names the project's files by relative paths."""

    def moved(place: Place) -> Place:
        return replace(place, file=place.file and Path(shown_path(place.file)).as_posix())

    return replace(
        capture,
        calls=tuple(replace(call, place=moved(call.place)) for call in capture.calls),
        readouts=tuple(replace(each, place=moved(each.place)) for each in capture.readouts),
        remarks=tuple(replace(each, place=each.place and moved(each.place)) for each in capture.remarks),
    )


def _write_graph(path: Path, side: Evaluator) -> None:
    if drawing := next((call for call in side.capture.calls if call.random), None):
        raise OnnxdiffError(
            f"{short_name(drawing.place.op)} draws random numbers, which {path} cannot hold. "
            "Name a folder as the reference, and it becomes a capture."
        )
    # Where ONNX Runtime would not repeat a call, the graph holds its recorded results.
    calls = (
        replace(call, fragment=None) if audit.result in ("opaque", "exporter", "runtime") else call
        for call, audit in zip(side.capture.calls, side.audits, strict=True)
    )
    save_whole_graph(replace(side.capture, calls=tuple(calls)), path)
