"""A capture's gradients and update. They are optional, and their tensors lie in a file of their own."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from onnxdiff.core.capture import Capture, Clipping, Update, Value
from onnxdiff.core.place import Place
from onnxdiff.storage import schema, tensors
from onnxdiff.storage.limits import Refused

_GRADIENT, _APPLIED, _UPDATED = "gradient/", "applied/", "updated/"


def training_tensors(capture: Capture) -> tuple[dict[str, Value], dict[str, np.ndarray]]:
    groups = {_GRADIENT: capture.gradients or {}}
    if capture.update:
        groups |= {_APPLIED: capture.update.gradients, _UPDATED: capture.update.weights}
    arrays = {prefix + name: x for prefix, group in groups.items() for name, x in group.items()}
    return {name: Value(name, x.shape, x.dtype.name, "result") for name, x in arrays.items()}, arrays


def training_entry(capture: Capture) -> schema.TrainingEntry | None:
    if capture.gradients is None:
        return None
    entry = None
    if update := capture.update:
        entry = schema.UpdateEntry(
            place=schema.PlaceEntry(**asdict(update.place)),
            settings={meaning: schema.SettingEntry(name=x, value=y) for meaning, (x, y) in update.settings.items()},
            calls=update.calls,
            reduction=schema.PlaceEntry(**asdict(update.reduction)) if update.reduction else None,
            groups=None if update.groups is None else {meaning: dict(x) for meaning, x in update.groups.items()},
            clipping=schema.ClippingEntry(**asdict(update.clipping)) if update.clipping else None,
            backward=schema.PlaceEntry(**asdict(update.backward)) if update.backward else None,
            stale=update.stale,
            sharded=update.sharded,
        )
    return schema.TrainingEntry(dtypes={x: y.dtype for x, y in training_tensors(capture)[0].items()}, update=entry)


def with_training(capture: Capture, run: schema.RunEntry, file: Callable[[], Path]) -> Capture:
    if (entry := run.training) is None:
        return capture
    values = {}
    for key, dtype in entry.dtypes.items():
        if (name := key.partition("/")[2]) not in capture.values:
            raise Refused(f"it has a gradient or an update for {name}, which is no value")
        values[key] = Value(key, capture.values[name].shape, dtype, "result")
    arrays = tensors.mapped(file(), values)

    def group(prefix: str) -> Mapping[str, np.ndarray]:
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}

    update = None
    if step := entry.update:
        settings = {meaning: (each.name, each.value) for meaning, each in step.settings.items()}
        clip = step.clipping
        update = Update(
            _place(step.place),
            settings,
            group(_APPLIED),
            group(_UPDATED),
            step.calls,
            reduction=_place(step.reduction) if step.reduction else None,
            before=capture.tensors,
            earlier=run.options.update or 0,
            groups=step.groups,
            clipping=Clipping(_place(clip.place), clip.by, clip.limit, clip.norm) if clip else None,
            backward=_place(step.backward) if step.backward else None,
            stale=step.stale,
            sharded=step.sharded,
        )
    return replace(capture, gradients=group(_GRADIENT), update=update)


def _place(entry: schema.PlaceEntry) -> Place:
    return Place(**entry.model_dump())
