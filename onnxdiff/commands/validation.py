"""Refuse before the long work what would otherwise fail after it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from onnxdiff.commands.options import Request
from onnxdiff.core.files import check_outputs, check_unread
from onnxdiff.core.mode import LABEL
from onnxdiff.core.report import SIDES
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.names import ModelSource
from onnxdiff.sides.opening import are_two_workers
from onnxdiff.sides.subject import Subject, mode_for
from onnxdiff.storage.steps import check_series_destination


def validate(request: Request) -> None:
    options, subjects = request.options, list(request.subjects.values())
    first, exported = subjects[0], [each.name for each in subjects if each.kind in ("onnx", "program")]
    mistakes = {
        "Saving weights writes A's checkpoint after the sync. Add --sync-weights.": (
            options.save_weights and not options.sync_weights
        ),
        "A map holds the pairing of the sync. Add --sync-weights.": options.save_map and not options.sync_weights,
        "--random-weights would overwrite --weights-b. Leave one of them out.": (
            options.random_weights and options.weights_b
        ),
        "--init compares the weights that the models are built with. Load no others.": (
            options.init and (options.random_weights or options.weights_b)
        ),
        "--checkpoint-key chooses within --weights-a or --weights-b. Add one of them.": (
            options.checkpoint_key and not (options.weights_a or options.weights_b)
        ),
        "Syncing would overwrite --weights-a. Leave one of them out.": options.sync_weights and options.weights_a,
        "Only a live model takes other weights, and this one is stored. Name the model's file.": (
            (options.weights_a and first.kind) or ((options.weights_b or options.random_weights) and subjects[-1].kind)
        ),
        "--patch edits A's source and builds A again. Name A's Python file, and give B by its name too.": (
            options.patch and not _can_be_patched(subjects)
        ),
        f"--repeat {options.repeat} is out of range. Give 1 or more.": options.repeat < 0,
        f"--timeout {options.timeout or 0:g} is out of range. Give a positive number of seconds.": (
            options.timeout is not None and not 0 < options.timeout < 1e9
        ),
        f"--max-memory {options.max_memory or 0:g} is out of range. Give 1 or more, in GiB.": (
            options.max_memory is not None and not 1 <= options.max_memory < 1e6
        ),
        "--one-at-a-time is for two models that are given by name. Leave it out.": (
            options.one_at_a_time and not are_two_workers(subjects)
        ),
        "Reproducers are written for one input. Give that one with --input.": (
            options.reproducers and len(request.samples) > 1
        ),
        f"{''.join(exported[:1])} runs in the mode that it was exported in. Leave out --train.": (
            exported and options.mode.train and request.command != "capture"
        ),
        "--update-reference needs the name of the reference. Add --reference golden.": (
            options.update_reference and not options.reference
        ),
        "--backend names the compiler of --compiled. Add that, or leave the backend out.": (
            options.backend and not options.compiled
        ),
        f"--compiled and --repeat need a live model, and {first.name} is a stored one.": (
            request.command == "check" and first.kind and (options.compiled or options.repeat)
        ),
        f"--minutes {options.minutes or 0:g} is out of range. Give a positive number.": (
            options.minutes is not None and not options.minutes > 0
        ),
        f"--rounds {options.rounds} is out of range. Give 1 or more.": options.rounds is not None
        and options.rounds < 1,
        "A search runs in workers that may crash. Name a framework, or the model's .py file.": (
            request.command == "search" and not isinstance(first.model, ModelSource)
        ),
        f"{first.name} is searched from its own examples. Leave out the input and --train, or name a model.": (
            request.searches_framework and (request.inputs.args or request.inputs.kwargs or options.train)
        ),
        f"{first.name} is a recorded run already. Name a model.": (
            request.command == "capture" and first.kind in ("capture", "series", "job", "log")
        ),
    }
    if mistake := next((message for message, made in mistakes.items() if made), None):
        raise OnnxdiffError(mistake)
    if kind := recorded_kind(request):
        _refuse_live_options(request, kind)
    if options.weight_map:
        from onnxdiff.conversion.weight_map import read_map  # It needs pydantic.

        read_map(options.weight_map)
    _check_files(request)


def _can_be_patched(subjects: Sequence[Subject]) -> bool:
    port, reference = subjects[0].model, subjects[-1]
    has_source = isinstance(port, ModelSource) and (port.file is None or port.file.suffix == ".py")
    return has_source and (isinstance(reference.model, ModelSource) or reference.kind is not None)


def recorded_kind(request: Request) -> str | None:
    """For two series, two logs, or a distributed job and anything else. Each has a pipeline of its own."""
    kinds = [each.kind for each in request.subjects.values()]
    if request.command == "compare" and "job" in kinds:
        return "job"
    return kinds[0] if kinds in (["series"] * 2, ["log"] * 2) else None


def replaced_files(request: Request) -> list[Path]:
    """Every file that the run may replace or remove, also inside the folders that it writes."""
    options, replaced = request.options, _output_files(request)
    for capture in (options.output, options.update_reference and options.reference):
        if capture:
            replaced += capture.rglob("*")
    if options.reproducers:
        replaced += options.reproducers.glob("[0-9]*/*")
    return replaced


def _output_files(request: Request) -> list[Path]:
    options, golden = request.options, request.golden
    graphs = [options.save_onnx / f"{side}.onnx" for side in SIDES] if options.save_onnx else []
    if golden and golden.kind == "onnx" and options.update_reference:
        graphs.append(golden.model.path)
    external_data = [Path(f"{path.resolve()}.data") for path in graphs]
    saved = filter(None, [options.save_weights, options.save_map, options.patch])
    return [*request.reports, *graphs, *external_data, *saved]


def _checkpoint_files(checkpoint: Path) -> list[Path]:
    from onnxdiff.storage.checkpoints import files_of  # It needs onnx.

    if not checkpoint.exists():
        raise OnnxdiffError(f"The checkpoint {checkpoint} does not exist. Check the name and the working directory.")
    with suppress(Exception):  # Loading says what is wrong with it, before anything is written.
        return [*files_of(checkpoint), checkpoint / "config.json"]
    return [checkpoint]


def _check_files(request: Request) -> None:
    options, files = request.options, _output_files(request)
    folders = [*filter(None, [options.save_onnx, options.reproducers])]
    read = [
        *request.read,
        *filter(None, [options.accept, options.weight_map]),
        *(x for each in request.subjects.values() for x in each.files),
    ]
    captures = [options.output] if options.output and not options.steps else []
    if golden := request.golden:
        _check_reference(request, golden)
        inside = [path for path in (*files, *folders) if path.resolve().is_relative_to(golden.model.path.resolve())]
        if inside and golden.kind == "capture":
            raise OnnxdiffError(f"{inside[0]} is part of the reference {golden.name}. Choose another name.")
        if not options.update_reference:
            read += golden.files
        elif golden.kind == "capture":
            captures.append(golden.model.path)
    for checkpoint in filter(None, [options.weights_a, options.weights_b]):
        read += _checkpoint_files(checkpoint)
    check_outputs(files, folders)
    for folder in captures:
        from onnxdiff.storage.writing import check_destination  # It needs pydantic and onnx.

        check_destination(folder)
    if options.output and options.steps:
        check_series_destination(options.output)
    check_unread(replaced_files(request), read)


def _check_reference(request: Request, golden: Subject) -> None:
    path, model, options = golden.model.path, request.subjects["a"], request.options
    if model.kind and path.resolve() == model.model.path.resolve():
        raise OnnxdiffError(f"{path} is both the model and the reference. Name the model's file.")
    if len(request.samples) > 1 and (options.update_reference or golden.kind == "capture"):
        raise OnnxdiffError("A reference holds the run on one input. Give that one with --input.")
    labelled = any(LABEL in each.kwargs for each in (request.inputs, *request.samples.values()))
    if golden.kind == "onnx" and (mode_for([model], options.mode).train or labelled):
        raise OnnxdiffError(f"{path} holds no train mode and no loss. Name a folder, and it becomes a capture.")
    if not options.update_reference and not path.exists():
        raise OnnxdiffError(f"The reference {path} does not exist. Write it first, with --update-reference.")
    if not options.update_reference and golden.kind == "capture" and not path.is_dir():
        raise OnnxdiffError(f"{path} is no reference. Name a capture's folder or an .onnx file.")


def _refuse_live_options(request: Request, kind: str) -> None:
    options, is_log = request.options, kind == "log"
    given = {
        "--input": request.inputs.args or request.inputs.kwargs or request.samples,
        "--init": options.init,
        "--map": options.weight_map,
        "--sync-weights": options.sync_weights and request.subjects["a"].kind,
        "--save-weights": options.save_weights,
        "--save-map": options.save_map,
        "--save-onnx": options.save_onnx,
        "--reproducers": options.reproducers,
        "--patch": options.patch,
        "--repeat": options.repeat,
        "--backward": is_log and options.mode.differentiates,
        "--exact": options.exact,
        "--where": is_log and options.where,
        "--pair": is_log and options.pairs,
        "--ignore": is_log and options.ignore,
        "--only": is_log and options.only,
    }
    if flag := next((flag for flag, value in given.items() if value), None):
        what = {"log": "two logs", "series": "two series", "job": "a distributed job"}[kind]
        hint = ", or name the live model first" if flag == "--sync-weights" and kind == "job" else ""
        raise OnnxdiffError(f"{flag} does not apply to {what}. Leave it out{hint}.")
