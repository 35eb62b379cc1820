"""Attach an ONNX fragment to each recorded call, exporting each distinct call once."""

import hashlib
import inspect
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from onnxdiff.core.capture import Call
from onnxdiff.core.converter import Converter, Example, Traits
from onnxdiff.core.fragment import Fragment
from onnxdiff.core.patterns import in_or_near
from onnxdiff.core.place import Place
from onnxdiff.errors import ExportFailure, NotEvaluable
from onnxdiff.recording.aliases import AliasWrite
from onnxdiff.recording.batch_statistics import measured, statistics_model
from onnxdiff.recording.cache import FragmentCache
from onnxdiff.recording.families import family, resized
from onnxdiff.recording.indexing import indexing_model
from onnxdiff.recording.replay import NativeStep
from onnxdiff.recording.series import find_series
from onnxdiff.recording.tape import Tape
from onnxdiff.reference.normalise import normalise
from onnxdiff.reference.runtime import run_fragment
from onnxdiff.reference.sampling import is_near

_MOST_EXPORTS_OF_A_LINE = 16


def exported_calls(
    converter: Converter, tape: Tape, environment: Mapping[str, str], only: Sequence[str] = ()
) -> tuple[Call, ...]:
    """With the patterns of `only`, a call far from those they name is exported only if it has weights to pair."""
    near = in_or_near(only, [call.place for call in tape.calls])
    sources = [_source_hash(Path(inspect.getfile(each)).parent) for each in (type(converter), normalise)]
    context = repr((sorted(environment.items()), onnx.__version__, sources))

    @cache
    def key_of(*identity: Hashable) -> str:
        return hashlib.sha256(f"{context}{identity}".encode()).hexdigest()

    outcomes: dict[int, Fragment | str] = {}
    keys: dict[int, str] = {}
    examples: dict[str, Example] = {}
    firsts: dict[str, Call] = {}
    by_line: Counter[Place] = Counter()
    written_here: dict[str, Fragment | str] = {}
    for call, step in zip(tape.calls, tape.steps, strict=True):
        if isinstance(step, AliasWrite):
            outcomes[call.index] = _normalised(step.model(), (step.target, step.alias), (step.target,))
        elif not isinstance(step, NativeStep):
            outcomes[call.index] = call.opaque_reason or ""
        elif call.random:
            outcomes[call.index] = "it draws random numbers"
        elif step.operation.statistics:
            model = statistics_model(measured(step.operation.statistics, step), step.traits, step.unreturned)
            outcomes[call.index] = _normalised(model, step.traits, step.results)
        elif step.operation.differentiates:
            outcomes[call.index] = "it takes a gradient"
        elif step.operation.key is None:
            outcomes[call.index] = "it is a custom operation, or has an argument that ONNX cannot hold"
        else:
            keys[call.index] = key = key_of(step.operation.key, _types(step.traits), _types(step.results), step.written)
            wanted = call.index in near or any(tape.values[name].kind == "parameter" for name in call.inputs)
            if key in examples or key in written_here or not wanted:
                continue
            by_line[call.place] += 1
            if by_line[call.place] > _MOST_EXPORTS_OF_A_LINE and (indexing := indexing_model(step)):
                written_here[key] = _normalised(indexing, step.traits, step.results)
            else:
                operands = tuple(tape.arrays[name] for name in call.inputs)
                examples[key] = Example(step.operation, operands, step.traits, step.results, step.outputs, step.written)
                firsts[key] = call
    exported = _export(converter, examples, firsts, tape.arrays) | written_here
    outcomes |= {index: exported.get(key, "--only leaves it out") for index, key in keys.items()}
    return tuple(_attach(call, outcomes[call.index]) for call in tape.calls)


def _export(
    converter: Converter, examples: Mapping[str, Example], calls: Mapping[str, Call], arrays: Mapping[str, np.ndarray]
) -> dict[str, Fragment | str]:
    disk = FragmentCache.default()
    found = {key: entry for key in examples if (entry := disk.get(key)) is not None}
    missing = {key: example for key, example in examples.items() if key not in found}
    if missing:
        exported = _export_by_series(converter, missing, calls, arrays)
        # An exception speaks against a call only if the exporter was seen to work.
        works = any(isinstance(entry, Fragment) for entry in exported.values())
        for key, entry in exported.items():
            found[key] = entry
            if not isinstance(entry, ExportFailure) or (works and not entry.passing):
                disk.put(key, entry)
        disk.trim()
    return found


def _export_by_series(
    converter: Converter, examples: Mapping[str, Example], calls: Mapping[str, Call], arrays: Mapping[str, np.ndarray]
) -> dict[str, Fragment | str]:
    all_series = list(find_series(examples, {key: calls[key].place for key in examples}))
    between = {key for series in all_series for key in series.positions.keys() - series.samples}
    found = _export_by_family(converter, {key: each for key, each in examples.items() if key not in between})
    for series in all_series:
        for key, model in series.models(found):
            example, results = examples[key], [arrays[name] for name in calls[key].outputs]
            fragment = _normalised(model, example.traits, example.results)
            if isinstance(fragment, Fragment) and _gives(fragment, example.operands, results):
                found[key] = fragment
    return found | _export_by_family(converter, {key: each for key, each in examples.items() if key not in found})


def _gives(fragment: Fragment, operands: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> bool:
    """A wrong guess must not reach the audit, which would blame the exporter for it."""
    try:
        found = run_fragment(fragment, operands)
    except NotEvaluable:
        return False
    return all(is_near(x, y) for x, y in zip(results, found, strict=True))


def _export_by_family(converter: Converter, examples: Mapping[str, Example]) -> dict[str, Fragment | str]:
    heads: dict[Hashable, str] = {}
    head_of = {key: heads.setdefault(family(example) or key, key) for key, example in examples.items()}
    found = _export_each(converter, {key: examples[key] for key in heads.values()})
    for key, example in examples.items():
        if key not in found and (model := resized(found[head_of[key]], example)):
            found[key] = _normalised(model, example.traits, example.results)
    return found | _export_each(converter, {key: example for key, example in examples.items() if key not in found})


def _export_each(converter: Converter, examples: Mapping[str, Example]) -> dict[str, Fragment | str]:
    models = converter.export(list(examples.values())) if examples else []
    return {
        key: model if isinstance(model, str) else _normalised(model, example.traits, example.results)
        for (key, example), model in zip(examples.items(), models, strict=True)
    }


def _normalised(model: onnx.ModelProto, inputs: Sequence[Traits], outputs: Sequence[Traits]) -> Fragment | str:
    try:
        return normalise(model, _types(inputs), _types(outputs))
    except NotEvaluable as error:
        return str(error)


def _attach(call: Call, outcome: Fragment | str) -> Call:
    return (
        replace(call, fragment=outcome) if isinstance(outcome, Fragment) else replace(call, opaque_reason=str(outcome))
    )


def _types(tensors: Sequence[Traits]) -> tuple[tuple[tuple[int, ...], str], ...]:
    return tuple((each.shape, each.dtype) for each in tensors)


@cache
def _source_hash(package: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()
