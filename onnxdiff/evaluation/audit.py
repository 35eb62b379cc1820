"""Hold each call against its fragment, and say whose fault a difference is."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.audit import Audit
from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.draws import well_conditioned_inputs
from onnxdiff.core.fragment import Fragment
from onnxdiff.core.program import Replay, leaves_order_open
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.screen import screen
from onnxdiff.reference import emulation, formats, tolerances
from onnxdiff.reference.blocks import run_in_blocks
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.deviation import Deviation, deviation
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reference.runtime import usable

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class _Outcome:
    """How a call's results compare with the reference's, by the worst of them."""

    excess: float
    description: str = ""
    vacuous: bool = False
    comparable: bool = True
    deviations: Sequence[Deviation] = ()

    @property
    def agrees(self) -> bool:
        return self.excess <= 1

    def relative(self) -> float:
        return max((each.relative for each in self.deviations), default=np.inf)


def audit_capture(capture: Capture, replay: Replay | None) -> tuple[Audit, ...]:
    """One audit for each call. Without `replay`, a kernel's fault cannot be told from the exporter's."""
    return tuple(audit_call(capture, call, replay) for call in capture.calls)


def audit_call(capture: Capture, call: Call, replay: Replay | None) -> Audit:
    fragment = call.fragment
    if fragment is None:
        return Audit("opaque", detail=call.opaque_reason or "The call has no ONNX form.")
    inputs, native = ([np.asarray(capture.tensors[name]) for name in names] for names in (call.inputs, call.outputs))
    runtimes = _runtime_results(fragment, inputs, capture.environment.get("device", "cpu"))
    if "cpu" in runtimes and not call.random:
        excesses = [screen(fragment, inputs, native, runtime) for runtime in runtimes.values()]
        if None not in excesses:
            return Audit("clean", max(excess or 0.0 for excess in excesses))
    try:
        reference = evaluate(fragment, [exact(x) for x in inputs], native=True)
    except NotEvaluable as error:
        return Audit("opaque", detail=f"Its ONNX form cannot be evaluated: {error}.")
    outcome = _compare(native, reference)
    if call.random and not outcome.agrees:
        return Audit("opaque", detail="The call draws random numbers, which its ONNX form does not repeat.")
    if not outcome.agrees and outcome.comparable and not inputs and all(map(_is_same_table, native, reference)):
        return Audit("opaque", detail="Its ONNX form holds the same table, with other last bits.")
    if not outcome.agrees and outcome.comparable and leaves_order_open(call):
        order = np.argsort(reference[0].value, None)
        if _compare([np.sort(native[0], None)], [reference[0].rearranged(lambda x: x.ravel()[order])]).agrees:
            return Audit(
                "opaque", detail="It gives the values of its ONNX form in another order, which it leaves open."
            )
    if not outcome.agrees:
        return (
            _emulated(fragment, inputs, native, outcome)
            or _misread_view(call, inputs, reference, replay, outcome)
            or _blame(outcome, _on_random_inputs(capture, call, fragment, replay))
        )
    if outcome.vacuous:
        on_random = _on_random_inputs(capture, call, fragment, replay)
        if on_random is None or on_random.vacuous or not on_random.agrees:
            return Audit("opaque", outcome.excess, "Rounding can change its result too much to check its ONNX form.")
    for device, runtime in runtimes.items():
        if not (second := _compare(runtime, reference)).agrees:
            detail = f"The call agrees with the float64 reference, and ONNX Runtime on {device} does not."
            return Audit("runtime", outcome.excess, f"{detail} {second.description}")
    return Audit("clean", outcome.excess)


def _is_same_table(native: np.ndarray, reference: Bounded) -> bool:
    """A window is a difference of numbers near its peak, so each element carries the rounding of that."""
    room = tolerances.LAST_BITS / 2 * np.abs(reference.value).max(initial=0) if is_float(native.dtype) else 0
    return bool(np.allclose(native, reference.value, rtol=0, atol=room))


def _runtime_results(fragment: Fragment, inputs: Arrays, device: str) -> dict[str, Arrays]:
    """By device. The CPU is always asked: on a GPU, ONNX Runtime calls the same cuDNN and cuBLAS as the framework."""
    results: dict[str, Arrays] = {}
    for each in dict.fromkeys(("cpu", usable(device))):
        with suppress(NotEvaluable):
            results[each] = run_in_blocks(fragment, inputs, each)
    return results


def _kind(dtype: np.dtype) -> str:
    return "floats" if is_float(dtype) else {"b": "booleans", "c": "complex numbers"}.get(dtype.kind, "integers")


def _compare(results: Arrays, reference: Sequence[Bounded]) -> _Outcome:
    if len(results) != len(reference):
        return _Outcome(np.inf, f"It gives {len(results)} results, not {len(reference)}.", comparable=False)
    for result, expected in zip(results, reference, strict=True):
        found, wanted = (f"{_kind(x.dtype)} of shape {list(x.shape)}" for x in (result, expected.value))
        if found != wanted:
            return _Outcome(np.inf, f"It gives {found}, and the ONNX form defines {wanted}.", comparable=False)
    deviations = [deviation(exact(result), expected) for result, expected in zip(results, reference, strict=True)]
    if all(each.agrees for each in deviations):
        excess = max((each.excess for each in deviations), default=0.0)
        vacuous = any(each.vacuous > tolerances.MOSTLY for each in deviations)
        return _Outcome(excess, vacuous=vacuous, deviations=deviations)
    index, worst = max(enumerate(deviations), key=lambda entry: entry[1].excess)
    which = f"Result {index + 1} of {len(results)}: " if len(results) > 1 else ""
    times = f" That is up to {worst.excess:,.1f} times what rounding explains." if worst.excess < 1e6 else ""
    return _Outcome(worst.excess, which + worst.describe() + times, deviations=deviations)


def _emulated(fragment: Fragment, inputs: Arrays, native: Arrays, outcome: _Outcome) -> Audit | None:
    floats = [result for result in native if is_float(result.dtype)]
    if not outcome.comparable or not (emulation.can_emulate(fragment) or any(x.dtype.itemsize == 2 for x in floats)):
        return None
    # TF32 and float16 have the same precision. Results that all fit a 16-bit format were stored in it.
    stored = [
        name
        for name in ("bfloat16", "float16")
        if all(np.array_equal(formats.round_to(x, name), x.astype(np.float64), equal_nan=True) for x in floats)
    ]
    for each in dict.fromkeys([*map(emulation.Emulation, stored), *emulation.emulations([fragment])]):
        try:
            emulated = emulation.emulate(fragment, [exact(x) for x in inputs], each)
        except NotEvaluable:
            continue
        if each.format in stored:
            emulated = tuple(_stored_in(x, each.format) for x in emulated)
        left = _compare(native, emulated)
        # Such a layer's bound grows to the size of the format's rounding, and would let any fault of that size pass.
        loose = emulation.is_recurrent(fragment) and each.format not in stored
        if loose and tolerances.RECURRENT_GAIN * left.relative() > outcome.relative():
            continue
        close = left.excess <= min(tolerances.EMULATION, outcome.excess / tolerances.EMULATION_GAIN)
        if (left.agrees and not left.vacuous) or (close and not left.agrees):
            detail = f"{each} reproduces the result. {outcome.description}"
            return Audit("precision", outcome.excess, detail, each.format)
    return None


def _stored_in(x: Bounded, name: str) -> Bounded:
    if not is_float(x.value.dtype):
        return x
    size = np.where(np.isfinite(x.value), np.abs(x.value), 0.0)
    return Bounded(
        x.value, x.radius + tolerances.HALF_RESULT * formats.unit_roundoff(name) * size + formats.underflow(name)
    )


def _misread_view(
    call: Call, inputs: Arrays, reference: Sequence[Bounded], replay: Replay | None, outcome: _Outcome
) -> Audit | None:
    with suppress(NotEvaluable):
        if replay and _compare(replay(call.index, inputs, contiguous=True), reference).agrees:
            detail = "The call agrees with the float64 reference when it is made again on dense copies of its operands."
            return Audit("kernel", outcome.excess, f"{detail} {outcome.description}")
    return None


def _on_random_inputs(capture: Capture, call: Call, fragment: Fragment, replay: Replay | None) -> _Outcome | None:
    if replay is None:
        return None
    inputs = well_conditioned_inputs(capture, call)
    try:
        native = replay(call.index, inputs, contiguous=True)
        return _compare(native, evaluate(fragment, [exact(x) for x in inputs], native=True))
    except NotEvaluable:
        return None


def _blame(outcome: _Outcome, on_random: _Outcome | None) -> Audit:
    if outcome.comparable and on_random is not None and on_random.agrees and not on_random.vacuous:
        detail = "The kernel is right on ordinary random inputs, and departs from the float64 reference on these."
        return Audit("kernel", outcome.excess, f"{detail} {outcome.description}")
    if not outcome.comparable:
        detail = "The call was exported wrongly."
    elif on_random is None or on_random.agrees:
        detail = "The call does not do what its ONNX form says: either the export or the kernel is wrong."
    else:
        detail = (
            "The call does not do what its ONNX form says, on ordinary random inputs either: "
            "it was exported wrongly, or its kernel is always wrong."
        )
    return Audit("exporter", outcome.excess, f"{detail} {outcome.description}")
