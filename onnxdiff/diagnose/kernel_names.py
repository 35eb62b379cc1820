"""Name the GPU kernels that each flagged call launches."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from onnxdiff.core.place import Place
from onnxdiff.core.report import Finding, SideName
from onnxdiff.core.result import Result
from onnxdiff.core.text import cut, listed
from onnxdiff.diagnose.notes.settings import on_gpu
from onnxdiff.errors import short_reason
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.recording.replay import NativeStep, Replayer
from onnxdiff.recording.snapshot import drawing_from
from onnxdiff.sides.local import LocalSide
from onnxdiff.sides.side import Side

_LONGEST_NAME = 160  # the arguments of a C++ template go on for thousands of characters


def with_kernel_names(
    result: Result, sides: Mapping[SideName, Side], evaluator: Mapping[SideName, Evaluator]
) -> Result:
    """Ask last: a profiler can bring a worker down."""
    for name, side in sides.items():
        if on_gpu(evaluator[name].capture.environment):
            result = _with_names_of(result, name, side, evaluator[name])
    return result


def _with_names_of(result: Result, name: SideName, side: Side, evaluator: Evaluator) -> Result:
    # Of the passes through a loop, the one that is furthest off comes last and stays.
    ranked = sorted(evaluator.capture.calls, key=lambda call: (evaluator.audits[call.index].excess, -call.index))
    calls = {call.place: call.index for call in ranked}
    flagged = [*result.findings, *(note for note in result.all_notes if note.cause in ("kernel", "precision"))]
    wanted = {place: calls[place] for item in flagged if (place := _flagged_place(item, name)) and place in calls}
    sentences: dict[int, str] = {}
    # A stored capture cannot be asked and a worker may die, and the report is worth more than the names.
    with suppress(Exception):
        sentences = side.perform(partial(_profile, sorted(wanted.values())), "profiling a call") if wanted else {}

    def extended(item: Finding) -> Finding:
        place = _flagged_place(item, name)
        if place not in wanted or wanted[place] not in sentences:
            return item
        line = f"Kernels of side {name}: {sentences[wanted[place]]}"
        return replace(item, evidence=f"{item.evidence}\n{line}" if item.evidence else line)

    notes = tuple(extended(note) if note in flagged else note for note in result.notes)
    return replace(result.reworded(extended), notes=notes)


def _flagged_place(item: Finding, side: SideName) -> Place | None:
    """A replay runs only the eager forward pass, and no kernel is to blame for weights."""
    if item.phase != "forward" or item.cause == "weights":
        return None
    return item.at(side) if item.side in (side, None) else None


def _profile(calls: Sequence[int], side: LocalSide) -> dict[int, str]:
    converter, capture, replay = side.converter, side.recording.capture, side.recording.replay
    if not isinstance(replay, Replayer):
        return {}
    sentences = {}
    for index in calls:
        if not isinstance(step := replay.steps[index], NativeStep):
            continue
        try:
            # The operands are made first, since giving them their strides launches kernels too.
            operands = [
                converter.to_tensor(capture.tensors[name], traits.device, traits)
                for name, traits in zip(capture.calls[index].inputs, step.traits, strict=True)
            ]
            with drawing_from(step.random_state, converter):
                sentences[index] = _listed(converter.kernels(partial(step.outputs, operands, converter.is_tensor)))
        except Exception as error:
            sentences[index] = f"unknown, since the profiler failed ({short_reason(error)})."
    return sentences


def _listed(kernels: Sequence[str]) -> str:
    names = [cut(name.removeprefix("void "), _LONGEST_NAME) for name in dict.fromkeys(kernels)]
    return listed(names, separator="; ") or "the profiler saw none."
