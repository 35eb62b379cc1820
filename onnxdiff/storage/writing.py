"""Write a capture's folder, whole or not at all."""

import hashlib
import math
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.files import check_outputs, keep_permissions
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.place import Place
from onnxdiff.core.scratch import scratch_folder
from onnxdiff.errors import OnnxdiffError
from onnxdiff.storage import limits, schema, tensors
from onnxdiff.storage.limits import Refused
from onnxdiff.storage.reading import read_header
from onnxdiff.storage.tagged import encode
from onnxdiff.storage.training import training_entry, training_tensors
from onnxdiff.storage.trials import trial_entries, trial_tensors


def check_destination(folder: Path) -> None:
    """Only a new folder, an empty one, or one that holds a capture and nothing else may be written."""
    if folder.exists() and not folder.is_dir():
        raise OnnxdiffError(f"Cannot write a capture to {folder}: it is a file. Give the name of a new folder.")
    held = {path.relative_to(folder).as_posix() for path in folder.glob("*")} - {schema.FRAGMENTS}
    held |= {path.relative_to(folder).as_posix() for path in folder.glob(f"{schema.FRAGMENTS}/*")}
    try:
        own = {schema.HEADER, *read_header(folder).files} if held else set()
    except (Refused, OSError):
        own = set()
    if foreign := sorted(held - own):
        raise OnnxdiffError(
            f"Writing a capture to {folder} would delete {foreign[0]}, which is no part of a capture that this "
            "release can read. Give the name of a new folder."
        )
    if Path.cwd().is_relative_to(folder.resolve()):
        raise OnnxdiffError(f"A capture replaces its folder, and {folder} is the working directory. Name another.")
    check_outputs([], [folder.resolve().parent])


def write_capture(
    folder: Path, capture: Capture, audits: Sequence[Audit], inputs: Inputs, *, model: str, options: schema.RunOptions
) -> None:
    check_destination(folder)
    distinct = dict.fromkeys(call.fragment.data for call in capture.calls if call.fragment)
    fragments = {data: f"{schema.FRAGMENTS}/{index}.onnx" for index, data in enumerate(distinct)}
    if len(capture.calls) > limits.NODES:
        raise OnnxdiffError(f"A capture holds at most {limits.NODES:,} calls. Use a shorter input, or compare live.")
    run = schema.dump(_run(capture, audits, inputs, fragments, model, options))
    if len(run) > limits.JSON_BYTES:
        raise OnnxdiffError("This run has too many calls for one capture. Use a shorter input, or compare live.")
    target, (trained, arrays) = folder.resolve(), training_tensors(capture)
    tried = trial_tensors(capture.trials)
    values = [*capture.values.values(), *trained.values(), *tried[0].values()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _check_space(folder, len(run) + sum(map(len, fragments)) + sum(map(tensors.byte_size, values)))
        with scratch_folder(target.parent) as scratch:
            draft = Path(scratch, "new")
            (draft / schema.FRAGMENTS).mkdir(parents=True)
            files = {
                schema.RUN: _write(draft / schema.RUN, [run]),
                schema.TENSORS: _write(draft / schema.TENSORS, tensors.chunks(capture.values, capture.tensors)),
                **{name: _write(draft / name, [data]) for data, name in fragments.items()},
            }
            if capture.gradients is not None:
                files[schema.TRAINING] = _write(draft / schema.TRAINING, tensors.chunks(trained, arrays))
            if capture.trials:
                files[schema.TRIALS] = _write(draft / schema.TRIALS, tensors.chunks(*tried))
            writer = f"onnxdiff {version('onnxdiff')}"
            header = schema.Header(kind="onnxdiff capture", format=schema.FORMAT, written_by=writer, files=files)
            _write(draft / schema.HEADER, [schema.dump(header)])
            check_destination(folder)
            keep_permissions(target, draft)
            _swap(draft, target, Path(scratch, "old"))
    except OSError as error:
        raise OnnxdiffError(f"Cannot write {folder}: {error.strerror or error}.") from error


def _check_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder.resolve().parent).free):
        raise OnnxdiffError(
            f"The capture {folder} needs {needed / 2**20:,.1f} MiB, and its disk has {free / 2**20:,.1f} MiB free. "
            "Make room, choose another place, or use a smaller batch."
        )


def _write(path: Path, chunks: Iterable[bytes | memoryview]) -> schema.FileEntry:
    digest = hashlib.sha256()
    with path.open("xb") as file:
        for chunk in chunks:
            file.write(chunk)
            digest.update(chunk)
        file.flush()
        os.fsync(file.fileno())
        return schema.FileEntry(bytes=file.tell(), sha256=digest.hexdigest())


def _swap(draft: Path, target: Path, aside: Path) -> None:
    """No portable call replaces a folder that has files, so the old one steps aside, and returns after a failure."""
    try:
        if target.exists():
            target.rename(aside)
        draft.rename(target)
    except BaseException:
        if aside.exists() and not target.exists():
            aside.rename(target)
        raise


def _run(
    capture: Capture,
    audits: Sequence[Audit],
    inputs: Inputs,
    fragments: dict[bytes, str],
    model: str,
    options: schema.RunOptions,
) -> schema.RunEntry:
    return schema.RunEntry(
        model=model,
        environment=dict(capture.environment),
        options=options,
        args=[encode(item, capture.inputs, str(position)) for position, item in enumerate(inputs.args)],
        kwargs={key: encode(item, capture.inputs, key) for key, item in inputs.kwargs.items()},
        inputs=dict(capture.inputs),
        outputs=dict(capture.outputs),
        values={
            name: schema.ValueEntry(
                shape=list(value.shape), dtype=value.dtype, kind=value.kind, requires_grad=value.requires_grad
            )
            for name, value in capture.values.items()
        },
        calls=[_call(call, audit, fragments) for call, audit in zip(capture.calls, audits, strict=True)],
        readouts=[
            schema.ReadoutEntry(value=each.value, place=_place(each.place), before_call=each.before_call)
            for each in capture.readouts
        ],
        remarks=[
            schema.RemarkEntry(
                message=each.message, place=_place(each.place) if each.place else None, hides_results=each.hides_results
            )
            for each in capture.remarks
        ],
        state=dict(capture.state),
        literals=None if capture.literals is None else {x: encode(y, {}, x) for x, y in capture.literals.items()},
        unsaved=list(capture.unsaved),
        training=training_entry(capture),
        trials=trial_entries(capture.trials),
    )


def _call(call: Call, audit: Audit, fragments: dict[bytes, str]) -> schema.CallEntry:
    excess = float(audit.excess) if math.isfinite(audit.excess) else None
    return schema.CallEntry(
        place=_place(call.place),
        arguments={name: encode(item, {}, name) for name, item in call.arguments.items()},
        inputs=list(call.inputs),
        roles=list(call.roles),
        outputs=list(call.outputs),
        fragment=fragments[call.fragment.data] if call.fragment else None,
        opaque_reason=call.opaque_reason,
        random=call.random,
        follows_readout=call.follows_readout,
        audit=schema.AuditEntry(result=audit.result, excess=excess, detail=audit.detail, precision=audit.precision),
    )


def _place(place: Place) -> schema.PlaceEntry:
    return schema.PlaceEntry(**asdict(place))
