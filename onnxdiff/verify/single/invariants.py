"""What must hold for any call, and so can be tested with no reference.

1. A view gives the same result as its dense copy.
2. An operand gets the same gradient whether the other operands are frozen or trained.
3. A call that is not in place leaves its operands as they were.
4. A call that works element by element gives the same whether it broadcasts an operand or gets it expanded.
"""

import re
from collections.abc import Container, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from math import prod
from typing import Literal

import numpy as np

from onnxdiff.core.arrays import gap, is_float, real, same_values
from onnxdiff.core.capture import Call
from onnxdiff.core.claims import Witness
from onnxdiff.core.converter import Traits
from onnxdiff.core.draws import seeded
from onnxdiff.core.layout import dense_strides
from onnxdiff.core.program import leaves_order_open
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.evaluation.gradient_audit import backward_pass, differentiable_results, is_custom, role_of
from onnxdiff.recording.recorder import may_write
from onnxdiff.recording.replay import NativeStep
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.reference.opaque import Function, bound_opaque
from onnxdiff.sides.local import LocalSide
from onnxdiff.sides.side import Side
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.selection import Selection

Test = Literal["view", "frozen", "operand", "broadcast", "float64", "others", "crash"]
UPSTREAM_SEED = 104729
"""Not one that an input is drawn with: a normalisation has no gradient along its own input."""

_OF_MEMORY = re.compile(r"\.(as_strided\w*|set_|resize\w*|view|view_as\w*|as_complex|_\w+_alias\w*|\w*empty\w*)$")
"""These calls are defined by how their operand lies in memory."""
_RUNNING = re.compile(r"running|mean$|var(iance)?$|state|cache")
_INTERNAL = re.compile(r"\.(ops|_C_ops|incubate)\.|\._[a-z]")
"""Kernels that may write to an operand, and say so by no name."""


@dataclass(frozen=True, eq=False)
class Inconsistent(Witness):
    """A call gives one thing, and another in a way that must give the same."""

    test: Test
    side: Evaluator
    call: Call
    expected: Bounded | None
    found: np.ndarray | Failed
    _: KW_ONLY
    result: int = 0
    """The position of the output that differs, or that the gradient came from."""
    operand: int = 0
    """The position of the one that was overwritten, or whose gradient differs."""
    traits: Sequence[Traits] = ()
    """How the operands lay in memory, where that matters."""
    trained: Sequence[int] = ()
    """The operands that took a gradient."""
    thawed: Sequence[int] = ()
    """Those that took one in the run that gave `expected`."""
    sources: Sequence[str] = ()
    """For `others`: the functions that gave `expected`."""

    @property
    def fault(self) -> str:
        return fault_of(self.test)


def fault_of(test: Test) -> str:
    return f"fails the test '{test}'"


def is_view(traits: Traits) -> bool:
    """Whether its elements lie otherwise than in a fresh tensor. An axis of one element has any stride."""
    axes = zip(traits.shape, traits.strides, dense_strides(traits.shape), strict=False)
    return 0 not in traits.shape and (traits.offset > 0 or any(n > 1 and own != usual for n, own, usual in axes))


def broken_invariants(side: Side, evaluator: Evaluator, selection: Selection) -> list[Inconsistent]:
    """The rules of the forward pass, for a recorded run."""
    facts = side.perform(_facts, "looking for views") if side.live else {}
    found = []
    for index, (traits, written) in facts.items():
        call = evaluator.capture.calls[index]
        if selection.leaves_out_place(call.place):
            continue
        witness = changed_operand(evaluator, call, written)
        # A call that agrees with its ONNX form has read its operands rightly.
        if not witness and evaluator.audits[index].result in ("opaque", "exporter", "kernel"):
            witness = attempt(view_against_dense, evaluator, call, traits) or None
            witness = witness or attempt(broadcast_against_expanded, evaluator, call) or None
        if witness:
            found.append(witness)
    return found


def _facts(side: LocalSide) -> dict[int, tuple[Sequence[Traits], dict[int, int]]]:
    """By call: how its operands lay in memory, and what it wrote unannounced."""
    steps = enumerate(side.recording.steps)
    return {index: (step.traits, unannounced_writes(step)) for index, step in steps if isinstance(step, NativeStep)}


def unannounced_writes(step: NativeStep) -> dict[int, int]:
    """For each operand that changed without being meant to, the position of its new values among the outputs."""
    operation, first = step.operation, len(step.results) - len(step.unreturned)
    if operation.writes or operation.key is None or _INTERNAL.search(operation.name):
        return {}
    meant = {*may_write(operation, len(step.traits))}
    meant |= {at for at, role in enumerate(operation.roles) if _RUNNING.search(role)}
    return {at: output for output, at in enumerate(step.unreturned, first) if at not in meant}


def changed_operand(side: Evaluator, call: Call, written: dict[int, int]) -> Inconsistent | None:
    """A layer's own parameters and buffers are its to change."""
    capture = side.capture
    for position, output in written.items():
        before, after = capture.tensors[call.inputs[position]], capture.tensors[call.outputs[output]]
        if capture.values[call.inputs[position]].kind != "parameter" and not same_values(before, after):
            return Inconsistent(
                "operand", side, call, exact(np.array(before)), np.array(after), result=output, operand=position
            )
    return None


def view_against_dense(
    side: Evaluator, call: Call, traits: Sequence[Traits], failure: Failed | None = None
) -> Inconsistent | None:
    """Hold the recorded results against those on dense copies. `failure` says that the call refused its views."""
    if call.random or _OF_MEMORY.search(call.place.op) or not any(map(is_view, traits)) or side.replay is None:
        return None
    inputs, results = ([np.asarray(side.capture.tensors[x]) for x in names] for names in (call.inputs, call.outputs))
    on_copies = partial(side.replay, call.index, contiguous=True)
    dense = on_copies(inputs)
    if failure is not None:
        return Inconsistent("view", side, call, None, failure, traits=traits)
    if len(dense) != len(results) or all(map(same_values, dense, results)):
        return None
    bounds = bound_opaque(on_copies, [*map(exact, inputs)], [x.dtype.name for x in inputs])
    # A call that gives something else on each run says nothing about views.
    if first_apart(dense, bounds) is not None or first_apart(side.native(call, inputs), bounds) is None:
        return None
    at = first_apart(results, bounds)
    if at is None or _is_another_choice(side, call, at, on_copies):
        return None
    return Inconsistent("view", side, call, bounds[at], np.array(results[at]), result=at, traits=traits)


def _is_another_choice(side: Evaluator, call: Call, result: int, on_copies: Function) -> bool:
    """Whether a view and its copy differ only in an order that is left open, or in which of equal values they name."""
    inputs = [np.asarray(side.capture.tensors[name]) for name in call.inputs]
    if leaves_order_open(call):
        return same_values(*(np.sort(x[0], None) for x in (side.native(call, inputs), on_copies(inputs))))
    first = inputs[0]
    if side.capture.values[call.outputs[result]].dtype != "int64" or np.unique(first).size == first.size:
        return False
    ranks = first.argsort(None).argsort().reshape(first.shape).astype(first.dtype)
    untied = [ranks, *inputs[1:]]
    return bool(attempt(lambda: all(map(same_values, side.native(call, untied), on_copies(untied)))))


def broadcast_against_expanded(side: Evaluator, call: Call) -> Inconsistent | None:
    values, tensors = side.capture.values, side.capture.tensors
    shape, shapes = values[call.outputs[0]].shape, {values[name].shape for name in call.inputs}
    fits = all(
        len(x) <= len(shape) and all(n in (1, m) for n, m in zip(x[::-1], shape[::-1], strict=False)) for x in shapes
    )
    if call.random or is_custom(call) or len(call.outputs) > 1 or len(shapes) < 2 or not fits or prod(shape) < 3:
        return None
    if np.broadcast_shapes(*shapes) != shape or side.replay is None:
        return None
    run, found = partial(side.replay, call.index, contiguous=True), np.asarray(tensors[call.outputs[0]])
    expanded = [np.broadcast_to(tensors[name], shape).copy() for name in call.inputs]
    if (result := run(expanded)[0]).shape != shape or same_values(result, found):
        return None
    bound = bound_opaque(run, [*map(exact, expanded)], [x.dtype.name for x in expanded])[0]
    if first_apart([found], [bound]) is None:
        return None
    # A call may match an operand of fewer axes with the leading axes instead, as a loss does with one value a sample.
    leading = [tensors[x].reshape(values[x].shape + (1,) * (len(shape) - len(values[x].shape))) for x in call.inputs]
    if all(n in (1, m) for x in leading for n, m in zip(x.shape, shape, strict=True)):
        by_rows = run([np.broadcast_to(x, shape).copy() for x in leading])
        if first_apart(by_rows, [replace(bound, value=real(found))]) is None:
            return None
    # It works element by element if shuffling the operands shuffles the result, and each element can be had alone.
    order = np.random.default_rng(0).permutation(prod(shape))
    flat = run([x.ravel()[order] for x in expanded])
    if first_apart(flat, [bound.rearranged(lambda x: x.ravel()[order])]) is not None:
        return None
    worst = int(gap(real(found), real(result)).argmax())
    alone = run([x.ravel()[[worst]] for x in expanded])
    if first_apart(alone, [bound.rearranged(lambda x: x.ravel()[[worst]])]) is not None:
        return None
    return Inconsistent("broadcast", side, call, bound, found.copy())


def frozen_against_trained(side: Evaluator, call: Call, wanted: Container[str]) -> Inconsistent | None:
    """Hold the gradients of the `wanted` operands against those that they get when the others are trained too."""
    capture = side.capture
    floats = [at for at, name in enumerate(call.inputs) if is_float(capture.values[name].dtype)]
    trained = [at for at in floats if call.inputs[at] in wanted]
    thawed = [at for at in floats if at in trained or not _RUNNING.search(role_of(call, at))]
    # One result's gradient is enough here, and a script can repeat that.
    ends = differentiable_results(capture, call)[:1]
    if not (trained and ends) or thawed == trained or is_custom(call):
        return None
    upstream = {end: seeded(UPSTREAM_SEED, capture.values[call.outputs[end]].shape) for end in ends}
    own, other = (backward_pass(capture, call, positions, upstream) for positions in (trained, thawed))
    expected, found = side.dense_gradients(other), attempt(side.dense_gradients, own)
    witness = partial(Inconsistent, "frozen", side, call, result=ends[0], trained=trained, thawed=thawed)
    if isinstance(found, Failed):
        # A crash is the finding of the model's own backward pass.
        return None if found.crashed else witness(None, found, operand=trained[0])
    if all(same_values(found[at], expected[at]) for at in trained):
        return None
    bounds = side.bounded_gradients(other)
    at = first_apart([found[x] for x in trained], [bounds[x] for x in trained])
    return None if at is None else witness(bounds[trained[at]], found[trained[at]], operand=trained[at])


def first_apart(results: Sequence[np.ndarray], bounds: Sequence[Bounded]) -> int | None:
    if len(results) != len(bounds):
        raise NotEvaluable("it gives another number of results")
    for index, (result, bound) in enumerate(zip(results, bounds, strict=True)):
        if result.shape != bound.shape or not deviation(exact(result), bound).agrees:
            return index
    return None
