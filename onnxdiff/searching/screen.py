"""Run one case natively, and put it through the tests of `verify/single/`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxdiff.core.arrays import real
from onnxdiff.core.claims import Agrees, Differs
from onnxdiff.core.converter import Converter
from onnxdiff.core.draws import seeded
from onnxdiff.core.operations import label
from onnxdiff.core.registry import frameworks
from onnxdiff.errors import NotEvaluable
from onnxdiff.evaluation.gradient_audit import backward_pass, differentiable_results
from onnxdiff.searching.cases import Case, Run, Seed, not_run, run_case
from onnxdiff.searching.others import Other, Refused, agree, others_for
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.single import invariants
from onnxdiff.verify.single.backward import GradientAuditFails, gradient_status
from onnxdiff.verify.single.invariants import Inconsistent
from onnxdiff.verify.single.opinions import against_float64, against_others

Alarm = Inconsistent | GradientAuditFails


@dataclass(frozen=True)
class Risk:
    """A stage in which a crash would be a defect."""

    op: str
    phase: str
    witness: Callable[[], Inconsistent]


@dataclass
class Screen:
    converter: Converter
    device: str
    at_risk: Callable[[Risk | None], None]
    """Is told before each stage. None where a crash would prove nothing."""
    confirming: bool = False

    def __post_init__(self) -> None:
        self._others: dict[Seed, list[Other] | None] = {}
        self._is_strict = bool((catalogue := self.converter.catalogue()) and catalogue.checks_inputs)

    def run(self, case: Case) -> Run:
        return run_case(self.converter, case, self.device)

    def alarm(self, case: Case, *, gradients: bool) -> Alarm | None:
        """The first test that fails. Raises `NotEvaluable` for a case that is not valid."""
        opinions, vouched = self._opinions(case)
        # Even a framework that checks its inputs has kernels that take operands which do not fit each other.
        may_not_fit = case.doubt > 1 and len(case.operands) > 1 and not opinions
        alarm = self._first_alarm(case, opinions, vouched, gradients, may_not_fit)
        is_derivative = isinstance(alarm, GradientAuditFails)
        test = alarm.test if isinstance(alarm, Inconsistent) else None
        if test in ("view", "float64") and may_not_fit:
            raise NotEvaluable("its operands may not fit each other")
        if (is_derivative or test in ("float64", "others")) and case.leaves_domain:
            raise NotEvaluable("the function may take for granted what the seed's operands have, and these lack")
        return alarm

    def _first_alarm(
        self, case: Case, opinions: dict[str, list[np.ndarray]], vouched: bool, gradients: bool, may_not_fit: bool
    ) -> Alarm | None:
        if case.doubt > 1 and not (vouched or (self._is_strict and not case.repeats_indices)):
            raise NotEvaluable("nothing shows that this input is valid")
        is_valid = vouched or not case.doubt
        self.at_risk(Risk(case.seed.place.op, "forward", partial(self._crash, case)) if is_valid else None)
        run = self.run(case)
        side, call, traits = run.side, run.call, run.step.traits
        self.at_risk(None)
        if run.failure is not None:
            if witness := attempt(invariants.view_against_dense, side, call, traits, run.failure):
                return witness
            raise NotEvaluable(run.failure.reason)
        # A view may take another algorithm, in which a NaN spreads further, as by a product with the padding.
        has_nan = any(np.isnan(case.arrays[at]).any() for at in case.floats)
        forward: list[Callable[[], Inconsistent | None]] = [
            partial(invariants.changed_operand, side, call, invariants.unannounced_writes(run.step)),
            partial(invariants.view_against_dense, side, call, () if has_nan else traits),
            partial(invariants.broadcast_against_expanded, side, call),
            partial(against_float64, side, call),
            partial(against_others, side, call, opinions if _is_defined_alike(case) else {}),
        ]
        for test in forward:
            if witness := attempt(test):
                return replace(witness, traits=traits)
        # Two functions that disagree here mean something else by this input, so the other one vouches for nothing.
        if case.doubt > 1 and not self._is_strict and not any(agree(run.results, x) for x in opinions.values()):
            raise NotEvaluable("the other framework reads this input differently")
        if not gradients or case.repeats_indices:
            return None
        return self._of_gradients(case, run, is_valid or (self._is_strict and not may_not_fit))

    def _opinions(self, case: Case) -> tuple[dict[str, list[np.ndarray]], bool]:
        """What the functions of the same name give, and whether one that checks its inputs has taken these."""
        opinions, vouched = {}, False
        for other in self._others_of(case.seed):
            try:
                opinions[other.name] = other.results(case)
                vouched |= other.is_strict
            except Refused:
                if case.doubt:
                    raise
            except NotEvaluable:
                continue
        return opinions, vouched

    def is_valid(self, seed: Seed) -> bool:
        return not isinstance(attempt(self._others_of, seed), Failed)

    def meet(self, seed: Seed, results: Sequence[np.ndarray]) -> None:
        """Given what a seed gives, it need not run here."""
        found = others_for(self.converter, Case(seed, seed.operands), results)
        self._others[seed] = found if not seed.borrowed or any(each.is_strict for each in found) else None

    def _others_of(self, seed: Seed) -> list[Other]:
        if seed not in self._others:
            self._others[seed] = None  # This stays if the run raises.
            if not (run := self.run(Case(seed, seed.operands))).fails:
                self.meet(seed, run.results)
        if (others := self._others[seed]) is None:
            raise NotEvaluable("the seed itself is not valid")
        return others

    def _of_gradients(self, case: Case, run: Run, is_valid: bool) -> Alarm | None:
        side, call = run.side, run.call
        trained = [at for at in case.floats if case.operands[at].trained]
        ends, floats = differentiable_results(side.capture, call), [case.arrays[at] for at in case.floats]
        if not (trained and ends) or not all(x.itemsize >= 4 and np.isfinite(x).all() for x in floats):
            return None
        if is_valid:
            self.at_risk(Risk(call.place.op, "backward", partial(self._crash, case, run, trained, ends[0])))
        if self.confirming:
            # The pass that a reproducer makes. A crash in the audit's other runs must not be taken for one in this.
            upstream = {ends[0]: seeded(invariants.UPSTREAM_SEED, run.results[ends[0]].shape)}
            attempt(side.gradients, backward_pass(side.capture, call, trained, upstream))
            self.at_risk(None)
        status = gradient_status(side, call, {call.inputs[at] for at in trained})
        witness = status.witness if isinstance(status, Differs) else None
        self.at_risk(None)
        if isinstance(witness, GradientAuditFails) and (
            self._is_convention(case, run, witness, ends[0]) or self._is_rounding(case, witness)
        ):
            return None
        return replace(witness, traits=run.step.traits) if isinstance(witness, Alarm) else None

    def _is_convention(self, case: Case, run: Run, witness: GradientAuditFails, end: int) -> bool:
        """Whether the other framework gives the same gradient, or nothing shows that there should be another.

        A gradient that is missing may not be on offer, and the factors of a matrix have no one derivative. So those
        count only if the other framework gives the same results, and another gradient.
        """
        side, call = witness.side, witness.call
        at = call.roles.index(witness.audit.operand)
        upstream = seeded(invariants.UPSTREAM_SEED, run.results[end].shape)
        own = attempt(side.dense_gradients, backward_pass(side.capture, call, witness.trained, {end: upstream}))
        for other in self._others_of(case.seed):
            theirs = attempt(other.gradient, case, at, end, upstream)
            if isinstance(theirs, Failed) or isinstance(own, Failed):
                continue
            if len(call.outputs) == 1 or agree(run.results, other.results(case)):
                return agree([own[at]], [theirs])
        if witness.audit.missing:
            return not attempt(invariants.frozen_against_trained, side, call, {call.inputs[x] for x in witness.trained})
        return len(differentiable_results(side.capture, call)) > 1

    def _is_rounding(self, case: Case, witness: GradientAuditFails) -> bool:
        """Whether a finite gradient is right in float64. Mutations make many matrices that are nearly singular."""
        if witness.audit.nonfinite:
            return False
        wide = {at: replace(case.operands[at], array=real(case.arrays[at])) for at in case.floats}
        run = self.run(case.changed("float64", wide))
        wanted = {run.call.inputs[at] for at in witness.trained}
        return not run.fails and isinstance(gradient_status(run.side, run.call, wanted), Agrees)

    def _crash(self, case: Case, run: Run | None = None, trained: Sequence[int] = (), end: int = 0) -> Inconsistent:
        run = run or not_run(self.converter, case, self.device)
        witness = Inconsistent("crash", run.side, run.call, None, Failed("", crashed=True), traits=run.step.traits)
        return replace(witness, result=end, operand=trained[0], trained=trained) if trained else witness


def _is_defined_alike(case: Case) -> bool:
    """Other arguments may mean something else elsewhere. So may a function for which a framework has made a choice."""
    return not case.overrides and not any(label(case.seed.place.op) in x.built_in for x in frameworks().values())


def phase_of(alarm: Alarm) -> str:
    return "backward" if alarm.trained else "forward"
