"""The JSON files of format 1. Later releases may add fields, and must keep these. Unknown fields are ignored."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from onnxdiff.storage import limits
from onnxdiff.storage.limits import Refused

FORMAT = 1
HEADER, RUN, TENSORS, FRAGMENTS = "capture.json", "run.json", "tensors.safetensors", "fragments"
TRIALS = "trials.safetensors"
TRAINING = "training.safetensors"

Count = Annotated[int, Field(ge=0, lt=2**63)]


class Entry(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="ignore", protected_namespaces=())


class Version(Entry):
    """The part of the header that no format will change."""

    kind: Literal["onnxdiff capture"]
    format: Annotated[int, Field(ge=1)]


class FileEntry(Entry):
    bytes: Count
    sha256: str


class Header(Version):
    written_by: str
    files: dict[str, FileEntry]


class PlaceEntry(Entry):
    module: str
    op: str
    file: str | None
    line: Count | None


class ValueEntry(Entry):
    shape: Annotated[list[Count], Field(max_length=limits.AXES)]
    dtype: str
    kind: Literal["input", "parameter", "constant", "result"]
    requires_grad: bool = False


class AuditEntry(Entry):
    result: Literal["clean", "opaque", "precision", "kernel", "exporter", "runtime"]
    excess: float | None = 0.0
    """None where it is not finite."""
    detail: str = ""
    precision: str | None = None


class CallEntry(Entry):
    place: PlaceEntry
    arguments: dict[str, Any]
    inputs: list[str]
    roles: list[str]
    outputs: Annotated[list[str], Field(min_length=1)]
    fragment: str | None = None
    opaque_reason: str | None = None
    random: bool = False
    follows_readout: bool = False
    audit: AuditEntry


class ReadoutEntry(Entry):
    value: str
    place: PlaceEntry
    before_call: Count


class RemarkEntry(Entry):
    message: str
    place: PlaceEntry | None = None
    hides_results: bool = False


class RunOptions(Entry):
    """How the run was made."""

    train: bool = False
    backward: bool = False
    """Gradients were asked for. Where the capture holds none, a comparison counts them as not judged."""
    step: Count | None = None
    """Which call of the model it was, in a series."""
    update: Count | None = None
    """How many optimizer steps came before it."""


class SettingEntry(Entry):
    name: str
    value: bool | int | float | str | None


class ClippingEntry(Entry):
    place: PlaceEntry
    by: Literal["global norm", "norm", "value"]
    limit: Annotated[float, Field(gt=0)]
    norm: float | None = None


class UpdateEntry(Entry):
    place: PlaceEntry
    settings: dict[str, SettingEntry]
    calls: Count
    reduction: PlaceEntry | None = None
    groups: dict[str, dict[str, bool | int | float | str | None]] | None = None
    clipping: ClippingEntry | None = None
    backward: PlaceEntry | None = None
    stale: bool = False
    sharded: bool = False


class TrainingEntry(Entry):
    dtypes: Annotated[dict[str, str], Field(max_length=limits.VALUES)]
    update: UpdateEntry | None = None


class TrialEntry(Entry):
    name: str
    rounding: Annotated[float, Field(ge=0, le=1)] | None
    values: Annotated[dict[str, ValueEntry], Field(max_length=limits.VALUES)]
    """Under `input/`, `earlier/` and `output/`."""


class RunEntry(Entry):
    model: str
    environment: dict[str, str]
    options: RunOptions
    args: list[Any]
    kwargs: dict[str, Any]
    inputs: dict[str, str]
    outputs: dict[str, str]
    values: Annotated[dict[str, ValueEntry], Field(max_length=limits.VALUES)]
    calls: Annotated[list[CallEntry], Field(max_length=limits.NODES)]
    readouts: list[ReadoutEntry] = []
    remarks: list[RemarkEntry] = []
    state: dict[str, str] = {}
    literals: dict[str, Any] | None = None
    unsaved: list[str] = []
    training: TrainingEntry | None = None
    trials: Annotated[list[TrialEntry], Field(max_length=64)] = []


E = TypeVar("E", bound=Entry)


def parse(kind: type[E], text: bytes, name: str) -> E:
    try:
        return kind.model_validate(json.loads(text))
    except ValidationError as error:
        first = error.errors()[0]
        raise Refused(
            f"{name} is malformed at {'.'.join(map(str, first['loc'])) or 'the top'}: {first['msg']}"
        ) from None
    except RecursionError:
        raise Refused(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise Refused(f"{name} is not JSON ({error})") from None


def dump(entry: Entry) -> bytes:
    return json.dumps(entry.model_dump(), allow_nan=False).encode("ascii") + b"\n"
