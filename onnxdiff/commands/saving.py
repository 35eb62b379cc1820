"""`--save-weights` and `--save-map`: complete the conversion, check it natively, and only then write it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain

from onnxdiff.commands.options import Request
from onnxdiff.conversion.completion import Conversion
from onnxdiff.conversion.entries import entries_of, write_safetensors
from onnxdiff.conversion.further_runs import fresh_inputs, output_gaps, traced
from onnxdiff.conversion.plan import Evaluated, Plan
from onnxdiff.conversion.weight_map import map_text
from onnxdiff.core.capture import Capture
from onnxdiff.core.files import shown_path, write_text
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.report import Finding, Observation
from onnxdiff.core.result import Result
from onnxdiff.core.text import counted, listed
from onnxdiff.errors import OnnxdiffError
from onnxdiff.judge.selection import covers_path
from onnxdiff.reference import tolerances
from onnxdiff.sides.side import Side, both

_PAIRING_SEEDS, _CHECKING_SEEDS = range(100, 108), range(200, 206)
_FEW = 2  # fresh inputs, unless other data may run other layers


class Saving:
    """It runs both models again, so nothing may read the comparison's captures after it."""

    def __init__(
        self, sides: tuple[Side, Side], captures: tuple[Capture, Capture], request: Request, plan: Callable[..., Plan]
    ) -> None:
        self._sides, self._captures, self._request, self._plan = sides, captures, request, plan
        self._modes = {request.mode.train, False}
        read = {name for call in captures[0].calls for name in call.inputs}
        idle = any(
            x.requires_grad and x.kind == "parameter" and x.name not in read for x in captures[0].values.values()
        )
        self._branches = idle and any(each.readouts for each in captures)
        files = (request.options.save_weights, request.options.save_map)
        self._files = " and ".join(shown_path(path) for path in files if path)

    def added_to(self, result: Result) -> Result:
        self._request.progress("Completing the checkpoint")
        outputs_settled = all(x.status in ("agrees", "waived") for x in result.observations if x.kind == "output")
        usual = output_gaps(*self._captures) if outputs_settled else {}
        conversion = self._completed()
        # The notes below account for every entry.
        result = replace(result, coverage=replace(result.coverage, unpaired_parameters={}))
        ignored = [key for key in conversion.missing if any(covers_path(x, key) for x in self._request.options.ignore)]
        if missing := [key for key in conversion.missing if key not in ignored]:
            spare = f" b has these to spare: {listed(conversion.left_over, 8)}." * bool(conversion.left_over)
            why = f"no source in b was found for {counted(len(missing), 'trained weight')} of a: {listed(missing, 12)}."
            fix = (
                "Add inputs that run them with --each-input, name the layers as b does, or pass "
                f"--ignore {missing[0].rpartition('.')[0] or missing[0]} to keep the values that a was built with."
            )
            return result + self._refused(missing, why + spare, fix)
        self._request.progress("Checking the converted weights on fresh inputs")
        checked, failure = self._checked(usual)
        if failure:
            return result + self._failed(conversion, *failure, known=not outputs_settled)
        if not checked and conversion.inferred:
            why = f"no fresh input could be run, and only a pattern pairs {listed(conversion.inferred)}."
            return result + self._refused(conversion.inferred, why, "Add inputs that run them with --each-input.")
        if not checked and not outputs_settled:
            why = "the outputs were not shown to agree, and no fresh input could be run."
            return result + self._refused(list(conversion.formulas), why, "Mend the findings first, or accept them.")
        self._write(conversion)
        entries = (Observation("checkpoint", key, "waived" if key in ignored else "agrees") for key in conversion.a)
        return result + Result(tuple(entries), notes=(self._account(conversion, ignored, checked),))

    def _completed(self) -> Conversion:
        """Find the sources, and load their values into A."""
        (a, b), request = self._captures, self._request
        conversion = Conversion(entries_of(self._sides[0], a), entries_of(self._sides[1], b))
        conversion.add_run(self._plan(a, b).formulas(a, b))
        conversion.add_tables(a)
        synced = set(conversion.formulas)
        conversion.add_siblings()
        train = request.mode.train
        latest: Capture | None = b
        drawn = fresh_inputs(request.inputs, _PAIRING_SEEDS if self._branches else range(0))
        others = chain([(request.inputs, not train)], ((x, train) for x in chain(request.samples.values(), drawn)))
        for inputs, mode in others if self._sides[1].replays else ():
            if not (conversion.missing and conversion.left_over):
                break
            own, latest = self._run(inputs, mode)
            if own and latest and conversion.add_run(self._plan(own, latest).formulas(own, latest)):
                self._modes.add(mode)
                conversion.add_siblings()
        conversion.add_names(alike=a.environment["framework"] == b.environment["framework"])
        if later := {key: formula for key, formula in conversion.formulas.items() if key not in synced}:
            if not (latest := latest or traced(self._sides[1], request.inputs, train=train)):
                raise OnnxdiffError("Model b no longer runs on its input, so its weights cannot be read.")
            self._sides[0].load_weights(Evaluated(later, a, latest))
        return conversion

    def _run(self, inputs: Inputs, train: bool) -> tuple[Capture | None, Capture | None]:
        a, b = (partial(traced, side, inputs, train=train) for side in self._sides)
        return both(a, b)

    def _gaps(self) -> Iterator[tuple[Mapping[str, float], bool]]:
        for train in sorted(self._modes) if self._sides[1].replays else ():
            for inputs in fresh_inputs(self._request.inputs, _CHECKING_SEEDS[: None if self._branches else _FEW]):
                a, b = self._run(inputs, train)
                if b and (gaps := output_gaps(a, b) if a else {"the result": float("inf")}):
                    yield gaps, train

    def _checked(self, usual: Mapping[str, float]) -> tuple[list[float], tuple[str, float] | None]:
        """The largest gap of each run, or the first that is too large. `usual` has those that the comparison passed."""
        largest = []
        for gaps, train in self._gaps():
            least = tolerances.VISIBLE if train == self._request.mode.train else tolerances.OTHER_MODE
            for name, size in gaps.items():
                if size > max(least, tolerances.FRESH_INPUT * usual.get(name, 0)):
                    return [], (f"{name}{' in train mode' * train}", size)
            largest.append(max(gaps.values()))
        return largest, None

    def _failed(self, conversion: Conversion, output: str, size: float, *, known: bool) -> Result:
        how = f"differs from b's by {size:.2g} of its size" if size < float("inf") else "fails, or is nothing like b's"
        why = f"with the converted weights, on a fresh input, a's {output} {how}."
        why += f" Only a pattern pairs {listed(conversion.inferred)}." * bool(conversion.inferred and not known)
        fix = "Mend the findings first, or accept them." if known else "Compare on more inputs with --each-input."
        refusal = self._refused(list(conversion.formulas), why, fix)
        if known or size < tolerances.BEYOND_PRECISION:
            return refusal
        entries = tuple(replace(each, status="differs", doubt=None) for each in refusal.observations)
        return Result(entries, (replace(refusal.notes[0], cause="unexplained"),))

    def _refused(self, keys: list[str], why: str, fix: str) -> Result:
        entries = tuple(Observation("checkpoint", key, doubt="it was not written") for key in keys)
        return Result(entries, notes=(Finding("weights", f"Nothing was written to {self._files}: {why}", fix=fix),))

    def _write(self, conversion: Conversion) -> None:
        options, a = self._request.options, self._sides[0]
        if options.save_map:
            write_text(options.save_map, map_text(conversion.as_map()))
        if options.save_weights and options.save_weights.suffix == ".safetensors":
            a.perform(partial(write_safetensors, options.save_weights.absolute()), "saving the weights")
        elif options.save_weights:
            a.save_weights(options.save_weights)

    def _account(self, conversion: Conversion, ignored: list[str], checked: list[float]) -> Finding:
        made, copied = len(conversion.formulas), conversion.copied
        own = [key for key in conversion.a if key not in conversion.formulas and key not in ignored]

        def named(keys: list[str], words: str) -> str:
            return f"{len(keys)} {words}" + f" ({listed(keys, 4)})" * bool(keys)

        counts = [f"{copied} copied", f"{made - copied} transformed", named(own, "computed by a itself")]
        counts += [named(ignored, "ignored")] * bool(ignored)
        lines = [
            f"Wrote {self._files}. a has {len(conversion.a)} entries: {', '.join(counts)}.",
            f"b has {named(conversion.left_over, 'left over')}.",
            *[f"{named(conversion.inferred, 'did not run, and were paired by pattern')}."] * bool(conversion.inferred),
            f"In {counted(len(checked), 'native run')} on fresh inputs, the outputs were within {max(checked):.1e} of "
            "their size."
            if checked
            else "No fresh input could be run, so it is checked on the given one only.",
        ]
        return Finding("weights", " ".join(lines))
