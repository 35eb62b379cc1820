"""`--save-weights` and `--save-map`: complete the conversion, check it natively, and only then write it."""

import glob
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

from onnxdiff.commands.options import Request
from onnxdiff.conversion.alone import InputSearch
from onnxdiff.conversion.completion import Conversion
from onnxdiff.conversion.counterparts import out_of_order
from onnxdiff.conversion.entries import entries_of, write_safetensors
from onnxdiff.conversion.formulas import Formula
from onnxdiff.conversion.further_runs import Gaps, fresh_inputs, output_gaps, traced, weights_read
from onnxdiff.conversion.idle import IdleLayers
from onnxdiff.conversion.other_weights import other_weights, untested
from onnxdiff.conversion.patterns import layer_of
from onnxdiff.conversion.plan import Evaluated, Plan
from onnxdiff.conversion.stored_names import stored_rules
from onnxdiff.conversion.weight_map import WeightMap, map_text
from onnxdiff.core.capture import Capture
from onnxdiff.core.claims import Agrees, Claim, Differs, Observable, Unknown, Waived, Witness
from onnxdiff.core.files import replacing, shown_path
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.patterns import covers_path
from onnxdiff.core.place import is_inside
from onnxdiff.core.report import Finding
from onnxdiff.core.result import Result, claimed
from onnxdiff.core.text import counted, listed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.reference import tolerances
from onnxdiff.sides.side import Side, both
from onnxdiff.sides.variant import Variant
from onnxdiff.verify.verdict import observations

_PAIRING_SEEDS, _CHECKING_SEEDS = range(100, 108), range(200, 206)
_FEW = 2  # fresh inputs, unless other data may run other layers
_RUN_THEM = "Add inputs that run them with --each-input"


@dataclass
class _Check:
    """What the native runs have shown."""

    largest: list[float] = field(default_factory=list)
    """The largest gap of each run."""
    reached: set[str] = field(default_factory=set)
    failure: tuple[str, float] | None = None
    """The first output that was too far off, and its gap."""


class Saving:
    """It runs both models again, so nothing may read the comparison's captures after it."""

    def __init__(
        self, sides: tuple[Side, Side], captures: tuple[Capture, Capture], request: Request, plan: Callable[..., Plan]
    ) -> None:
        self._sides, self._captures, self._request, self._plan = sides, captures, request, plan
        self._modes = {request.mode.train, False}
        read = weights_read(captures[0])
        idle = any(
            x.requires_grad and x.kind == "parameter" and x.name not in read for x in captures[0].values.values()
        )
        self._branches = idle and any(each.readouts for each in captures)
        self._latest: Capture | None = captures[1]
        """B's last run, which is the only one whose tensors can be read."""
        files = (request.options.save_weights, request.options.save_map)
        self._files = " and ".join(shown_path(path) for path in files if path)

    def added_to(self, result: Result) -> Result:
        self._request.progress("Completing the checkpoint")
        options = self._request.options
        # --only names nothing that may differ, so it excuses no gap.
        outputs = [each.status for each in observations(result) if each.kind == "output"]
        settled = not options.only and all(status in ("agrees", "waived") for status in outputs)
        usual = output_gaps(*self._captures).sizes if settled else {}
        (a, b), (side_a, side_b) = self._captures, self._sides
        conversion = Conversion(entries_of(side_a, a), entries_of(side_b, b))
        idle = IdleLayers(conversion, InputSearch(self._sides, conversion.b, b), self._trace)
        self._complete(conversion, idle)
        # The notes below account for every entry.
        result = replace(result, coverage=replace(result.coverage, unpaired_parameters={}, idle_parameters={}))
        if missing := self._not_ignored(conversion.missing):
            spare = f" b has these to spare: {listed(conversion.left_over, 8)}." * bool(conversion.left_over)
            why = f"no source in b was found for {counted(len(missing), 'trained weight')} of a: {listed(missing, 12)}."
            keep = f"pass {_ignoring(missing)} to keep the values that a was built with"
            fix = f"{_RUN_THEM}, name the layers as b does, or {keep}."
            return result + self._refused(missing, why + spare, fix)
        # The fresh inputs below resemble the given one, and would miss what a trial shows, such as a padding id.
        if trial := next((finding.trial for finding in result.findings if finding.trial), None):
            why = f"with the converted weights, a differs from b with {trial}."
            return result + self._refused(list(conversion.formulas), why, "Fix the findings first, or accept them.")
        self._request.progress("Checking the converted weights on fresh inputs")
        check = self._checked(conversion, usual)
        refusal = self._refusal(conversion, check, settled=settled)
        unchecked = conversion.unchecked(check.reached)
        refusal = refusal or self._refusal_of_idle(conversion, idle, unchecked, usual)
        if refusal := refusal or (self._refusal_of_map(conversion, usual) if options.save_map else None):
            return result + refusal
        self._write(conversion)
        waived = {*conversion.missing, *unchecked}.difference(self._not_ignored(conversion.a))
        claims = (
            Claim(_entries([key]), Waived("--ignore") if key in waived else Agrees("a native run confirmed it"))
            for key in conversion.a
        )
        return result + Result(
            tuple(claims), notes=(self._account(conversion, unchecked, idle.confirmed, check.largest),)
        )

    def _not_ignored(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if not any(covers_path(each, key) for each in self._request.options.ignore)]

    def _complete(self, conversion: Conversion, idle: IdleLayers) -> None:
        """Find the sources, and load their values into A. What a run shows goes before any pattern."""
        (a, b), request, train = self._captures, self._request, self._request.mode.train
        conversion.add_run(self._formulas(a, b))
        conversion.add_tables(a)
        conversion.add_twins(b)
        synced = set(conversion.formulas)

        def pair(inputs: Inputs, mode: bool) -> None:
            if self._sides[1].replays and conversion.missing and conversion.left_over:
                own, other = self._run(inputs, mode)
                if own and other and conversion.add_run(self._formulas(own, other)):
                    self._modes.add(mode)

        for inputs in request.samples.values():
            pair(inputs, train)
        conversion.compared = set(conversion.formulas)
        # Not so where data picks the layers: behind an expert that lacks its weights, the two sides pick differently.
        if self._branches:
            conversion.add_siblings()
        drawn = fresh_inputs(request.inputs, _PAIRING_SEEDS if self._branches else range(0))
        for inputs, mode in [(request.inputs, not train), *((each, train) for each in drawn)]:
            pair(inputs, mode)
            conversion.add_siblings()
        idle.pair(self._formulas)
        conversion.add_names(alike=a.environment["framework"] == b.environment["framework"])
        if later := {key: formula for key, formula in conversion.formulas.items() if key not in synced}:
            if not (latest := self._latest or traced(self._sides[1], Variant(request.inputs, train))):
                raise OnnxdiffError("Model b no longer runs on its input, so its weights cannot be read.")
            self._sides[0].load_weights(Evaluated(later, a, latest))

    def _formulas(self, a: Capture, b: Capture) -> dict[str, Formula]:
        return self._plan(a, b).formulas(a, b)

    def _run(self, inputs: Inputs, train: bool) -> tuple[Capture | None, Capture | None]:
        return self._trace(Variant(inputs, train), Variant(inputs, train))

    def _trace(self, a: Variant, b: Variant) -> tuple[Capture | None, Capture | None]:
        own, self._latest = both(partial(traced, self._sides[0], a), partial(traced, self._sides[1], b))
        return own, self._latest

    def _gaps(self, inputs: Inputs, train: bool) -> Gaps:
        a, b = self._run(inputs, train) if self._sides[1].replays else (None, None)
        return output_gaps(a, b) if a and b else Gaps({"result": inf} if b else {})

    def _checked(self, conversion: Conversion, usual: Mapping[str, float]) -> _Check:
        """`usual` has the gaps that the comparison passed."""
        check, given = _Check(), self._request.inputs

        def runs() -> Iterator[tuple[Gaps, bool]]:
            for train in sorted(self._modes):
                for inputs in fresh_inputs(given, _CHECKING_SEEDS[: None if self._branches else _FEW]):
                    yield self._gaps(inputs, train), train
            # Train mode need not agree, unless it runs what a pattern has paired.
            if self._branches and True not in self._modes and (unchecked := conversion.unchecked(check.reached)):
                gaps = self._gaps(given, True)
                yield from [(gaps, True)] * (not gaps.reached.isdisjoint(unchecked))

        for gaps, train in runs():
            if failure := self._too_far(gaps, usual, train):
                return _Check(failure=failure)
            check.largest += [max(gaps.sizes.values())] if gaps.sizes else []
            check.reached |= gaps.reached
        return check

    def _too_far(self, gaps: Gaps, usual: Mapping[str, float], train: bool) -> tuple[str, float] | None:
        least = tolerances.VISIBLE if train == self._request.mode.train else tolerances.OTHER_MODE
        far = (x for x in gaps.sizes.items() if x[1] > max(least, tolerances.FRESH_INPUT * usual.get(x[0], 0)))
        return next(((name + " in train mode" * train, size) for name, size in far), None)

    def _refusal(self, conversion: Conversion, check: _Check, *, settled: bool) -> Result | None:
        every = list(conversion.formulas)
        mend = "Leave out --only." if self._request.options.only else "Mend the findings first, or accept them."
        if check.failure:
            why = f"with the converted weights, on a fresh input, {_apart(*check.failure)}."
            why += f" Only a pattern pairs {listed(conversion.inferred)}." * bool(conversion.inferred and settled)
            refusal = self._refused(every, why, "Compare on more inputs with --each-input." if settled else mend)
            if not settled or check.failure[1] < tolerances.BEYOND_PRECISION:
                return refusal
            finding = replace(refusal.notes[0], cause="unexplained")
            return claimed(Claim(_entries(every), Differs(Witness()), finding=finding))
        if not check.largest and not settled:
            return self._refused(every, "the outputs were not shown to agree, and no fresh input could be run.", mend)
        return None

    def _refusal_of_idle(
        self, conversion: Conversion, idle: IdleLayers, unchecked: list[str], usual: Mapping[str, float]
    ) -> Result | None:
        """For the trained weights that no run of the whole models has confirmed."""
        keys = [key for key in self._not_ignored(unchecked) if conversion.a[key].trained]
        read = weights_read(self._captures[1])
        left = [key for key in self._not_ignored(conversion.left_over) if conversion.b[key].trained and key not in read]
        if keys and left:
            # A layer that passes alone may still lack a BatchNorm or a branch that B keeps somewhere else.
            why = f"the models never ran {listed(keys)}, and b has weights left over that may belong to them"
            fix = f"{_RUN_THEM}, or name b's with --ignore if a has no use for them."
            return self._refused(keys, f"{why}: {listed(left)}.", fix)
        if crossed := sorted(out_of_order(conversion, keys)):
            why = f"the models never ran {listed(crossed)}, and their numbers do not say which of b's layers they are."
            return self._refused(crossed, why, f"{_RUN_THEM}, or number the layers as b does.")
        passed = tolerances.FRESH_INPUT * max(usual.values(), default=0)
        limit = min(max(passed, tolerances.VISIBLE), tolerances.BEYOND_PRECISION)
        if failure := idle.check(keys, limit):
            layer, size = failure
            keys = [key for key in keys if is_inside(key, layer)]
            why = f"{layer} never ran in the models. Run alone with the converted weights, {_apart('result', size)}."
            return self._refused(keys, why, f"{_RUN_THEM}, which shows the cause.")
        keys = [key for key in keys if key not in idle.confirmed]
        if keys := sorted(set(keys) - conversion.in_stacks(keys)):
            why = f"nothing confirms the sources of {listed(keys)}, since no layer that holds them could be run."
            return self._refused(keys, why, f"{_RUN_THEM}, or pass {_ignoring(keys)} to take them as they are.")
        return None

    def _refusal_of_map(self, conversion: Conversion, usual: Mapping[str, float]) -> Result | None:
        given, train, live = self._request.inputs, self._request.mode.train, self._sides[1].live
        a, b = self._run(given, train) if self._sides[1].replays else self._captures
        if not (a and b):
            raise OnnxdiffError("The models no longer run on their input, so the map cannot be checked.")
        keys = self._not_ignored(untested(conversion, b))
        dropped = [key for key in conversion.left_over if key in keys and (live or b.values[key].requires_grad)]
        if live and keys:
            with other_weights(self._sides, a, b, conversion, keys):
                failure = self._too_far(self._gaps(given, train), usual, train)
            how = failure and f"With other values for b's {listed(dropped or keys)}, {_apart(*failure)}"
        else:
            how = f"b uses {listed(dropped)}, and the map does not" * bool(dropped)
        why = f"the weights convert, but the map would be wrong for other checkpoints. {how}."
        fix = "Add a counterpart for each to a." if dropped else "Compare with a trained checkpoint loaded into b."
        return self._refused(list(conversion.formulas), why, fix) if how else None

    def _refused(self, keys: list[str], why: str, fix: str) -> Result:
        note = Finding("weights", f"Nothing was written to {self._files}: {why}", fix=fix)
        return Result((Claim(_entries(keys), Unknown("it was not written")),), notes=(note,))

    def _write(self, conversion: Conversion) -> None:
        options, a = self._request.options, self._sides[0]
        if options.save_map and not conversion.formulas:
            raise OnnxdiffError("No weight of a comes from b, so there is no map to write.")
        with ExitStack() as drafts:  # The map appears only once the weights are written too.
            if options.save_map:
                drafts.enter_context(replacing(options.save_map)).write_text(map_text(self._map(conversion)), "utf-8")
            if not options.save_weights:
                return
            # The draft is this process's, since an interrupt kills a worker before it can clean up.
            draft = drafts.enter_context(replacing(options.save_weights))
            if options.save_weights.suffix == ".safetensors":
                named = draft.with_suffix(".safetensors")  # A link may lead to a file of any name.
                a.perform(partial(write_safetensors, named), "saving the weights")
                named.replace(draft)
            else:
                a.save_weights(draft)

    def _map(self, conversion: Conversion) -> WeightMap:
        b = self._sides[1]
        stored = b.perform(stored_rules, "reading how the weights are stored") if b.live else []
        framework = self._captures[0].environment["framework"]
        return conversion.as_map().model_copy(update={"framework": framework, "stored": stored})

    def _account(self, conversion: Conversion, idle: list[str], alone: set[str], gaps: list[float]) -> Finding:
        made, copied, ignored = len(conversion.formulas), conversion.copied, conversion.missing
        unchecked = [key for key in idle if key not in alone]
        own = [key for key in conversion.a if key not in conversion.formulas and key not in ignored]

        def named(keys: list[str], words: str) -> str:
            return f"{len(keys)} {words}" + f" ({listed(keys, 4)})" * bool(keys)

        counts = [f"{copied} copied", f"{made - copied} transformed", named(own, "computed by a itself")]
        counts += [named(ignored, "ignored")] * bool(ignored)
        runs = f"In {counted(len(gaps), 'native run')} on fresh inputs"
        if not gaps:
            checked = "No fresh input could be run, so it is checked on the given one only."
        elif max(gaps) < tolerances.BEYOND_PRECISION:
            checked = f"{runs}, the outputs were within {max(gaps):.1e} of their size."
        else:
            checked = f"It does not reproduce b, as was ignored or allowed. {runs}, {_apart('output', max(gaps))}."
        lines = [
            f"Wrote {self._files}. Of a's entries: {', '.join(counts)}.",
            f"b has {named(conversion.left_over, 'left over')}.",
            checked,
        ]
        if alone:
            lines.append(f"{named(sorted(alone), 'did not run in the model, and were checked in their layers alone')}.")
        if unchecked:
            lines.append(f"No checked output depends on {listed(unchecked, 4)}, which only a pattern pairs.")
        return Finding("weights", " ".join(lines))


def _apart(output: str, size: float) -> str:
    how = f"differs from b's by {size:.2g} of its size" if size < inf else "fails, or is nothing like b's"
    return f"a's {output} {how}"


def _ignoring(keys: list[str]) -> str:
    return f"--ignore {glob.escape(layer_of(keys[0]) or keys[0])}"


def _entries(keys: Iterable[str]) -> tuple[Observable, ...]:
    return tuple(Observable("checkpoint", key) for key in keys)
