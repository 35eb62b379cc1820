"""Open files as sides, and find what a model must adopt to be compared with a capture."""

from collections.abc import Mapping
from pathlib import Path

from onnxdiff.core.inputs import Inputs
from onnxdiff.core.registry import frameworks
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.capture_side import check_comparable, check_inputs, inputs_of
from onnxdiff.sides.onnx_side import OnnxSide
from onnxdiff.sides.program_side import ProgramSide
from onnxdiff.sides.script import Script
from onnxdiff.sides.subject import Subject
from onnxdiff.storage.reading import StoredCapture, read_capture

_ONLY_IN_PAIRS = {
    "series": "is a series of captures. Compare it with another series, or name one of its step folders",
    "job": "holds the ranks of a distributed job. Only `onnxdiff compare` takes those",
    "log": "holds values and no model. Compare it with another log, or give it to `onnxdiff explain` as --observed",
}


def read_captures(subjects: Mapping[str, Subject]) -> dict[str, StoredCapture]:
    for each in subjects.values():
        if each.kind in _ONLY_IN_PAIRS:
            raise OnnxdiffError(f"{each.name} {_ONLY_IN_PAIRS[each.kind]}.")
    folders = {key: each.model.path for key, each in subjects.items() if each.kind == "capture"}
    if not folders:
        return {}
    captures = {key: read_capture(folder) for key, folder in folders.items()}
    if len(captures) == 2:
        check_comparable(*captures.values())
    return captures


def inputs_for(subjects: Mapping[str, Subject], captures: Mapping[str, StoredCapture], given: Inputs) -> Inputs:
    if not captures:
        return given
    if given.args or given.kwargs:
        for stored in captures.values():
            check_inputs(stored, given)
        return given
    return given if len(captures) == len(subjects) else inputs_of(next(iter(captures.values())))


def exported_side(path: Path, inputs: Inputs, folder: Path, device: str, script: Script | None) -> OnnxSide:
    """In a worker. A program's source arrives there without its framework's description, which cannot be pickled."""
    for framework in frameworks().values():
        if framework.program and framework.program.files(path):
            return ProgramSide(framework, path, inputs, folder=folder, device=device, script=script)
    return OnnxSide(path, inputs, folder=folder, device=device, script=script)
