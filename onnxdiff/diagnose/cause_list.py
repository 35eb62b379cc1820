"""The causes, each beside the witnesses that it takes. The first that recognises a witness explains it."""

from collections.abc import Callable
from types import UnionType
from typing import Any

from onnxdiff.core.claims import Witness
from onnxdiff.diagnose.causes import (
    always_wrong_kernel,
    attention,
    backward_crash,
    buffers,
    clipping,
    compiler,
    custom_backward,
    cut_gradient,
    definition,
    dropped_argument,
    dropped_result,
    earlier_shape,
    experts,
    extra_index,
    failed_audit,
    file_rounding,
    frozen,
    frozen_axis,
    gradient_hook,
    gradient_kernel,
    half_overflow,
    in_place,
    inconsistent_call,
    independent_start,
    inner_gradient,
    inverted_mask,
    kept_axis,
    kernel,
    kink,
    known_difference,
    later_pass,
    layout,
    lone_parameter,
    magnified,
    masked_rows,
    narrow_dtype,
    nonfinite,
    not_shown,
    optimiser_pass,
    optimizer,
    other_constant,
    other_gradient,
    other_loss,
    outside_code,
    raises,
    random_draws,
    reduced_precision,
    reduction,
    returned_values,
    same_samples,
    saturation,
    stale_gradients,
    table,
    tied_weights,
    train_mode,
    unequal_pieces,
    unsteady,
    weights,
    wiring,
)
from onnxdiff.diagnose.explanation import Explanation
from onnxdiff.verify.casts import NarrowCast, NarrowTable
from onnxdiff.verify.deployed.axes import AxisFrozen
from onnxdiff.verify.deployed.claims import FileRounds
from onnxdiff.verify.deployed.session import SessionDiffers
from onnxdiff.verify.failure import Raises
from onnxdiff.verify.forward import OneSidedNonfinite
from onnxdiff.verify.gradients.given import GivenDiffer, SameSamples
from onnxdiff.verify.gradients.whole_pass import BackwardCrash, UnrecordedGradient
from onnxdiff.verify.gradients.witnesses import GradientsDiffer, LoneParameter, LossesDiffer, SharedWeight
from onnxdiff.verify.latent import Latent
from onnxdiff.verify.literals import LiteralsDiffer
from onnxdiff.verify.outputs import LoneOutputs
from onnxdiff.verify.repeats import Unsteady
from onnxdiff.verify.single.backward import GradientAuditFails
from onnxdiff.verify.single.compiled import CompiledDiffers
from onnxdiff.verify.single.forward import AuditFails
from onnxdiff.verify.single.invariants import Inconsistent
from onnxdiff.verify.state import BufferDiffers
from onnxdiff.verify.trials.respellings import Respelled
from onnxdiff.verify.updates.later import LaterPassDiffers
from onnxdiff.verify.updates.settings import OptimizersDiffer
from onnxdiff.verify.weights import IndependentStart, OneSidedTie
from onnxdiff.verify.witnesses import Cancelled, DrawsDiffer, KernelOff, ResultsDiffer, WeightsDiffer

CAUSES: list[tuple[type[Witness] | UnionType, Callable[[Any], Explanation | None]]] = [
    (IndependentStart, independent_start.recognise),
    (WeightsDiffer, other_constant.recognise),
    (WeightsDiffer, weights.recognise),
    (OneSidedTie | SharedWeight, tied_weights.recognise),
    (DrawsDiffer, random_draws.recognise),
    # A region whose results differ. What needs no search comes first.
    (ResultsDiffer, masked_rows.recognise),
    (ResultsDiffer, magnified.recognise),
    (ResultsDiffer, half_overflow.recognise),
    (ResultsDiffer, dropped_result.recognise),
    (ResultsDiffer, extra_index.recognise),
    (ResultsDiffer, in_place.recognise),
    (ResultsDiffer, wiring.recognise),
    (ResultsDiffer, layout.recognise),
    (ResultsDiffer, inverted_mask.recognise),
    (ResultsDiffer, other_constant.recognise),
    (ResultsDiffer, table.recognise),
    (ResultsDiffer, known_difference.recognise),
    (ResultsDiffer, train_mode.recognise),
    (ResultsDiffer, reduced_precision.recognise),
    (ResultsDiffer, always_wrong_kernel.recognise),
    (ResultsDiffer, inner_gradient.recognise),
    (ResultsDiffer, attention.recognise),
    (ResultsDiffer, experts.recognise),
    (ResultsDiffer, kept_axis.recognise),
    (ResultsDiffer, earlier_shape.recognise),
    (ResultsDiffer, outside_code.recognise),
    (ResultsDiffer, definition.recognise),
    # The rest of the forward pass.
    (KernelOff, dropped_argument.recognise),
    (KernelOff, kernel.recognise),
    (NarrowCast | NarrowTable, narrow_dtype.recognise),
    (Cancelled | Latent | Respelled, not_shown.recognise),
    (OneSidedNonfinite, nonfinite.recognise),
    (LoneOutputs | LiteralsDiffer, returned_values.recognise),
    (Raises, raises.recognise),
    # An exported file as it is really run.
    (FileRounds, file_rounding.recognise),
    (AxisFrozen, frozen_axis.recognise),
    (SessionDiffers, saturation.recognise),
    (SessionDiffers, optimiser_pass.recognise),
    # Training.
    (GradientsDiffer, frozen.recognise),
    (GradientsDiffer, kink.recognise),
    (GradientsDiffer, gradient_kernel.recognise),
    (GradientsDiffer, cut_gradient.recognise),
    (GradientsDiffer, custom_backward.recognise),
    (GradientsDiffer, other_gradient.recognise),
    (LoneParameter, lone_parameter.recognise),
    (UnrecordedGradient, gradient_hook.recognise),
    (BackwardCrash, backward_crash.recognise),
    (BufferDiffers, buffers.recognise),
    (OptimizersDiffer, optimizer.recognise),
    (LaterPassDiffers, later_pass.recognise),
    # Recorded loops.
    (LossesDiffer, other_loss.recognise),
    (SameSamples, same_samples.recognise),
    (GivenDiffer, stale_gradients.recognise),
    (GivenDiffer, unequal_pieces.recognise),
    (GivenDiffer, clipping.recognise),
    (GivenDiffer, reduction.recognise),
    # One model alone.
    (AuditFails | GradientAuditFails, failed_audit.recognise),
    (Inconsistent, inconsistent_call.recognise),
    (CompiledDiffers, compiler.recognise),
    (Unsteady, unsteady.recognise),
]
