"""Files as sides, and what a model must adopt to face a capture. Nothing heavy is imported unless there is a file."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import Mode
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.names import StoredSource
from onnxdiff.sides.subject import Subject

if TYPE_CHECKING:
    from onnxdiff.sides.side import Side
    from onnxdiff.storage.reading import StoredCapture

_ONLY_IN_PAIRS = {
    "series": "is a series of captures. Compare it with another series, or name one of its step folders",
    "log": "holds values and no model. Compare it with another log, or give it to `onnxdiff explain` as --observed",
}


def read_captures(subjects: Mapping[str, Subject]) -> dict[str, "StoredCapture"]:
    for each in subjects.values():
        if each.kind in _ONLY_IN_PAIRS:
            raise OnnxdiffError(f"{each.name} {_ONLY_IN_PAIRS[each.kind]}.")
    folders = {key: each.model.path for key, each in subjects.items() if each.kind == "capture"}
    if not folders:
        return {}
    from onnxdiff.sides.capture_side import check_comparable
    from onnxdiff.storage.reading import read_capture

    captures = {key: read_capture(folder) for key, folder in folders.items()}
    if len(captures) == 2:
        check_comparable(*captures.values())
    return captures


def inputs_for(subjects: Mapping[str, Subject], captures: Mapping[str, "StoredCapture"], given: Inputs) -> Inputs:
    if not captures:
        return given
    from onnxdiff.sides.capture_side import check_inputs, inputs_of

    if given.args or given.kwargs:
        for stored in captures.values():
            check_inputs(stored, given)
        return given
    return given if len(captures) == len(subjects) else inputs_of(next(iter(captures.values())))


def mode_for(subjects: Iterable[Subject], asked: Mode) -> Mode:
    for each in subjects:
        if each.kind == "capture":
            from onnxdiff.storage.reading import read_options

            made = read_options(each.model.path)
            if asked.train and not made.train:
                raise OnnxdiffError(f"{each.name} was captured in eval mode. Leave out --train, or capture with it.")
            return replace(asked, train=made.train, backward=asked.backward or made.backward)
    return asked


def file_side(
    source: StoredSource, stored: "StoredCapture | None", inputs: Inputs, folder: Path, timeout: float | None
) -> "Side":
    if stored is not None:
        from onnxdiff.sides.capture_side import StoredSide

        return StoredSide(stored)
    if source.kind == "onnx":
        from onnxdiff.sides.onnx_side import OnnxSide

        return OnnxSide(source.path, inputs, folder=folder)
    from onnxdiff.sides.program_side import PaddleProgramSide

    return PaddleProgramSide(source.path, inputs, folder=folder, timeout=timeout)
