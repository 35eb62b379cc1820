"""Open a capture's folder. Nothing in it is trusted: it is checked here, so that no later stage has to."""

import hashlib
import math
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Call, Capture, Readout, Remark, Value
from onnxdiff.core.fragment import Fragment
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.place import Place
from onnxdiff.errors import OnnxdiffError
from onnxdiff.storage import limits, schema, tensors
from onnxdiff.storage.consistency import check_references, fits, read_fragment
from onnxdiff.storage.limits import Refused
from onnxdiff.storage.tagged import decode
from onnxdiff.storage.training import with_training
from onnxdiff.storage.trials import read_trials

_FILE_NAME = re.compile(r"([\w-]{1,100}/)?[\w-][\w.-]{0,100}", re.ASCII)
_UNSOUND = "its stored ONNX form is not valid"


@dataclass(frozen=True)
class StoredCapture:
    folder: Path
    model: str
    """The model's name when it was captured."""
    options: schema.RunOptions
    inputs: Inputs
    capture: Capture
    audits: tuple[Audit, ...]


def read_capture(folder: Path) -> StoredCapture:
    """The capture, with its tensors memory-mapped. Raises `OnnxdiffError` with the reason where it is refused."""
    with _refusing(folder):
        return _read(folder)


def read_options(folder: Path) -> schema.RunOptions:
    with _refusing(folder):
        return _run(folder, read_header(folder).files).options


@contextmanager
def _refusing(folder: Path) -> Iterator[None]:
    try:
        yield
    except _Newer as error:
        raise OnnxdiffError(f"Cannot read the capture {folder}: {error}. Upgrade onnxdiff.") from None
    except (Refused, OSError) as error:
        raise OnnxdiffError(f"Cannot read the capture {folder}: {error}. Copy it again, or make a new one.") from None


class _Newer(Refused):
    pass


def read_header(folder: Path) -> schema.Header:
    path = _regular_file(folder, schema.HEADER)
    limits.within(path.stat().st_size, limits.JSON_BYTES, f"bytes in {schema.HEADER}")
    text = path.read_bytes()
    if (found := schema.parse(schema.Version, text, schema.HEADER).format) > schema.FORMAT:
        raise _Newer(f"it is in format {found}, and this release reads up to format {schema.FORMAT}")
    return schema.parse(schema.Header, text, schema.HEADER)


def _run(folder: Path, files: Mapping[str, schema.FileEntry]) -> schema.RunEntry:
    return schema.parse(
        schema.RunEntry, _verified(folder, files, schema.RUN, limits.JSON_BYTES).read_bytes(), schema.RUN
    )


def _read(folder: Path) -> StoredCapture:
    files = read_header(folder).files
    run = _run(folder, files)
    check_references(run)
    names = list(dict.fromkeys(call.fragment for call in run.calls if call.fragment is not None))
    limits.within(
        sum(files[name].bytes for name in names if name in files), limits.FRAGMENT_BYTES, "bytes of fragments"
    )
    fragments = {name: read_fragment(_verified(folder, files, name, limits.FRAGMENT_BYTES), name) for name in names}
    values = {name: Value(name, tuple(v.shape), v.dtype, v.kind, v.requires_grad) for name, v in run.values.items()}
    arrays = tensors.mapped(_verified(folder, files, schema.TENSORS, limits.TENSOR_FILE_BYTES), values)

    def input_tensor(name: str) -> Any:
        if name not in run.inputs.values():
            raise Refused(f"an argument is the value {name}, which is no input")
        return arrays[name]

    inputs = Inputs(
        tuple(decode(item, input_tensor) for item in run.args),
        {key: decode(item, input_tensor) for key, item in run.kwargs.items()},
    )
    calls, audits = [], []
    for index, entry in enumerate(run.calls):
        call, audit = _call(index, entry, fragments.get(entry.fragment or "")), _audit(entry.audit)
        if entry.fragment is not None and not fits(call, values, arrays):
            # An exporter can write such a fragment, so it is no sign of damage. The call just cannot be judged.
            call = replace(call, fragment=None, opaque_reason=_UNSOUND)
            audit = audit if not audit.confirms_fragment else Audit("opaque", detail=_UNSOUND)
        calls.append(call)
        audits.append(audit)
    capture = Capture(
        calls=tuple(calls),
        values=values,
        tensors=arrays,
        inputs=run.inputs,
        outputs=run.outputs,
        environment=run.environment,
        readouts=tuple(Readout(each.value, _place(each.place), each.before_call) for each in run.readouts),
        remarks=tuple(
            Remark(each.message, _place(each.place) if each.place else None, each.hides_results) for each in run.remarks
        ),
        state=run.state,
        literals=None if run.literals is None else {x: decode(y, input_tensor) for x, y in run.literals.items()},
        unsaved=tuple(run.unsaved),
    )
    capture = with_training(capture, run, lambda: _verified(folder, files, schema.TRAINING, limits.TENSOR_FILE_BYTES))
    trials = read_trials(run, inputs, lambda: _verified(folder, files, schema.TRIALS, limits.TENSOR_FILE_BYTES))
    capture = replace(capture, trials=trials)
    return StoredCapture(folder, run.model, run.options, inputs, capture, tuple(audits))


def _regular_file(folder: Path, name: str) -> Path:
    if not _FILE_NAME.fullmatch(name):
        raise Refused(f"it names the file {name!r}, which is not a plain name inside its folder")
    path = folder / name
    if path.is_symlink() or ("/" in name and path.parent.is_symlink()):
        raise Refused(f"{name} is a symbolic link, and nothing outside the folder is read")
    if not path.exists():
        raise Refused(f"{name} is missing")
    if not stat.S_ISREG(path.stat().st_mode):
        raise Refused(f"{name} is not a regular file")
    return path


def _verified(folder: Path, files: Mapping[str, schema.FileEntry], name: str, limit: int) -> Path:
    path = _regular_file(folder, name)
    if name not in files:
        raise Refused(f"{schema.HEADER} has no checksum for {name}")
    size, written = path.stat().st_size, files[name]
    limits.within(size, limit, f"bytes in {name}")
    if size != written.bytes:
        change = "truncated" if size < written.bytes else "altered"
        raise Refused(f"{name} was {change}: it has {size:,} bytes, and {written.bytes:,} were written")
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    if digest.hexdigest() != written.sha256:
        raise Refused(f"{name} was altered: its checksum is not the one in {schema.HEADER}")
    return path


def _call(index: int, entry: schema.CallEntry, fragment: Fragment | None) -> Call:
    def no_tensor(name: str) -> None:
        raise Refused(f"call {index} has the tensor {name} among its plain arguments")

    return Call(
        index=index,
        place=_place(entry.place),
        arguments={name: decode(item, no_tensor) for name, item in entry.arguments.items()},
        inputs=tuple(entry.inputs),
        roles=tuple(entry.roles),
        outputs=tuple(entry.outputs),
        fragment=fragment,
        opaque_reason=entry.opaque_reason,
        random=entry.random,
        follows_readout=entry.follows_readout,
    )


def _audit(entry: schema.AuditEntry) -> Audit:
    return Audit(entry.result, math.inf if entry.excess is None else entry.excess, entry.detail, entry.precision)


def _place(entry: schema.PlaceEntry) -> Place:
    return Place(entry.module, entry.op, entry.file, entry.line)
