"""The trials of a capture: run them when it is made, and hold the other side against them later."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import TRIALS, Agrees, Claim, Differs, Waived, Witness
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.report import OTHER_SHAPES, Fault, Finding, SideName, opposite
from onnxdiff.core.result import Result, claimed, doubted
from onnxdiff.core.trial import Arrays, StoredTrial
from onnxdiff.reference import tolerances
from onnxdiff.sides.side import Side
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.trials.gaps import Paths, compared_paths, has_nan, output_gap, recorded_gap
from onnxdiff.verify.trials.inputs import shapes_of
from onnxdiff.verify.trials.variations import Variations, same_arrays

_MOST_BYTES = 8 << 20  # for one trial, since captures are committed and sent


def with_trials(side: Side, capture: Capture, inputs: Inputs) -> Capture:
    """A random model gets none: nothing would tell later whether the other side's draws can be made equal."""
    variations, found = Variations(inputs, [capture]), []
    # One keeps the given shapes, so that `--allow other-shapes` does not waive what padding shows.
    rounds = [variations.rounds(other_shapes=False)[0], *variations.rounds()]
    for options in () if any(call.random for call in capture.calls) else rounds:
        trials = [variations.trial(each if side.live else replace(each, second_call=False)) for each in options]
        if not (taken := attempt(side.run_first, trials)):
            continue
        position, run = taken
        trial, rounding = trials[position], None
        size = sum(array.nbytes for array in (*trial.inputs.arrays(), *run.outputs.values()))
        if size > _MOST_BYTES or has_nan(*run.outputs.values()):
            continue
        if taken := attempt(side.run_first, [replace(trial, float64=True)]):
            wide = taken[1].outputs
            rounding = min(output_gap(run.outputs, wide, [Paths(path, path) for path in wide]), 1.0)
        found.append(StoredTrial(variations.name(options[position]), trial, run.outputs, rounding))
    return replace(capture, trials=tuple(found))


def verify_stored_trials(
    models: ModelPair, sides: Mapping[SideName, Side], *, synced: bool, other_shapes: bool
) -> Result:
    """For a pair whose regions agree. A capture cannot be recorded again, so a difference here has no place."""
    own: SideName = "b" if models.sides["b"].capture.trials else "a"
    other, paths, result = opposite(own), compared_paths(models), Result()
    capture, tried = models.sides[own].capture, []
    for stored in capture.trials if paths and recorded_gap(models, paths) <= tolerances.PARTED else ():
        outputs = attempt(_outputs, stored, sides.get(other), models.sides[other].capture)
        if isinstance(outputs, Failed) and not result.notes:
            message = f"Side {other} refuses an input that side {own} took, with {stored.name}: {outputs.reason}"
            result += Result(notes=(Finding("definition", message, side=other, trial=stored.name),))
        if outputs is None or isinstance(outputs, Failed):
            continue
        a, b = (stored.outputs, outputs) if own == "a" else (outputs, stored.outputs)
        gap = output_gap(a, b, [x.of_call(n) for n in (0, 1) for x in paths] if stored.trial.earlier else paths)
        tried.append(stored.name)
        if gap <= max(tolerances.PARTED, tolerances.OWN_ROUNDING * (stored.rounding or 0.0)):
            result += claimed(Claim((TRIALS,), Agrees("the stored outputs are equal")))
            continue
        finding = _finding(stored, gap)
        given = {capture.values[name].shape for name in capture.inputs.values()}
        if not other_shapes and not given.issuperset(shapes_of(stored.trial.inputs)):
            result += claimed(Claim((TRIALS,), Waived(f"--allow {OTHER_SHAPES}", Witness()), finding=finding))
        elif stored.rounding is None or (synced and _has_idle_weights(models)):
            result += doubted(TRIALS, finding)
        else:
            return result + Result((Claim((TRIALS,), Differs(Witness()), finding=finding),), trials=tuple(tried))
    return result + Result(trials=tuple(tried))


def _outputs(stored: StoredTrial, side: Side | None, capture: Capture) -> Arrays | None:
    if side and side.replays and (side.live or not stored.trial.earlier):
        return side.run_first([stored.trial])[1].outputs
    alike = (x for x in capture.trials if x.name == stored.name and same_arrays(x.trial.inputs, stored.trial.inputs))
    return next((each.outputs for each in alike), None)


def _has_idle_weights(models: ModelPair) -> bool:
    """The sync has left those as they were, and a trial may reach them."""
    graph = models.graphs["a"]
    trained = (
        name for name, value in graph.capture.values.items() if value.kind == "parameter" and value.requires_grad
    )
    return any(name not in models.paired["a"] and not graph.consumers.get(name) for name in trained)


def _finding(stored: StoredTrial, gap: float) -> Finding:
    size = f"are up to {gap:.2g} of their size apart" if np.isfinite(gap) else "differ in their shapes or in NaN"
    return Finding(
        "unexplained",
        f"The models agree on the given input, and their outputs {size} with {stored.name}.",
        fix="To learn where, compare the two live models, or capture both on such an input.",
        faults=(Fault(stored.name),),
        trial=stored.name,
    )
