"""What `--ignore` and `--only` leave out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.graph import Graph, alike
from onnxdiff.core.mode import output_name
from onnxdiff.core.operations import family
from onnxdiff.core.patterns import covers, covers_path
from onnxdiff.core.place import Place
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.errors import OnnxdiffError
from onnxdiff.verify.model_pair import ModelPair


@dataclass(frozen=True)
class Selection:
    ignore: tuple[str, ...] = ()
    only: tuple[str, ...] = ()

    def leaves_out(self, models: ModelPair, region: Region) -> bool:
        """A region that also holds calls which `--ignore` does not name is judged."""
        if not (self.ignore or self.only):
            return False
        calls = _calls(models, region)

        def is_its_output(pattern: str) -> bool:
            return region.output is not None and covers_path(pattern, output_name(region.output))

        places = [call.place for side in SIDES for call in calls[side]]
        if self.only and not any(is_its_output(x) or any(covers(x, place) for place in places) for x in self.only):
            return True
        named = {side: [call for call in calls[side] if self._names(call)] for side in SIDES}
        whole = any(named.values()) and all(named[side] in ([], calls[side]) for side in SIDES)
        return any(map(is_its_output, self.ignore)) or (
            whole and (named == calls or _is_counterpart(models, region, named, calls))
        )

    def touches(self, models: ModelPair, region: Region) -> bool:
        return any(self._names(call) for calls in _calls(models, region).values() for call in calls)

    def borders(self, models: ModelPair) -> dict[str, str]:
        """The values of A and B at which ignored calls begin and end, where they share a region with other calls."""
        cuts: dict[str, str] = {}
        for region in models.regions if self.ignore else ():
            calls = _calls(models, region)
            named = {side: [call for call in calls[side] if self._names(call)] for side in SIDES}
            for side in SIDES:
                if not named[side] and len(others := named[opposite(side)]) == 1:
                    named[side] = [call for call in calls[side] if _stands_for(call, others[0])][:1]
            if not any(named.values()) or named == calls:
                continue
            ends = {side: _ends(models.graphs[side], named[side]) for side in SIDES if named[side]}
            if len(ends) == len(SIDES):
                cuts |= {a: b for a, b in zip(ends["a"], ends["b"], strict=True) if a and b}
        return cuts

    def _names(self, call: Call) -> bool:
        return any(covers(pattern, call.place) for pattern in self.ignore)

    def leaves_out_place(self, place: Place | None) -> bool:
        return self._refuses(lambda pattern: place is not None and covers(pattern, place))

    def leaves_out_output(self, path: str) -> bool:
        return self._refuses(lambda pattern: covers_path(pattern, output_name(path)))

    def _refuses(self, names: Callable[[str], bool]) -> bool:
        return any(map(names, self.ignore)) or (bool(self.only) and not any(map(names, self.only)))


def _calls(models: ModelPair, region: Region) -> dict[SideName, list[Call]]:
    computing = {side: models.computing(region, side) for side in SIDES}
    return computing if any(computing.values()) else {side: list(region.subgraph(side).calls) for side in SIDES}


def _is_counterpart(
    models: ModelPair, region: Region, named: Mapping[SideName, list[Call]], calls: Mapping[SideName, list[Call]]
) -> bool:
    """Where only one side is named: whether the other has a like call, a module of its own or a written-out form."""
    side = next(side for side in SIDES if named[side])
    others, parent = calls[opposite(side)], named[side][0].place.module.rpartition(".")[0]
    fits = any(_stands_for(call, own) or call.place.module != parent for call in others for own in named[side])
    return (fits or len(others) > 2) and not models.has_other_sources(region)


def _stands_for(call: Call, named: Call) -> bool:
    return alike(call, named) or (family(call.place.op) or "") == family(named.place.op)


def _ends(graph: Graph, calls: Sequence[Call]) -> tuple[str | None, str]:
    """The value that enters these calls, if there is just one, and the one that leaves them."""
    made = {value for call in calls for value in call.outputs}
    entering = {value for call in calls for value in graph.data_inputs(call)} - made
    return entering.pop() if len(entering) == 1 else None, (graph.used_outputs(calls[-1]) or calls[-1].outputs)[0]


def check_selection(a: Capture, b: Capture, pairs: Sequence[tuple[str, str]], selection: Selection) -> None:
    """A typing error in `--pair`, `--ignore` or `--only` must not pass for a hint that was taken."""
    if a.failure:
        return  # A name may be that of a layer which the run did not reach, and such a run never matches.
    for pair in pairs:
        for side, module, capture in zip("ab", pair, (a, b), strict=True):
            if module not in _modules(capture):
                hint = _suggestion(module, _modules(capture))
                raise OnnxdiffError(f"--pair: no module named {module!r} ran in model {side}. {hint}")
    for flag, pattern in [*(("--ignore", x) for x in selection.ignore), *(("--only", x) for x in selection.only)]:
        calls = any(covers(pattern, call.place) for call in (*a.calls, *b.calls))
        values = [*a.values.values(), *b.values.values()]
        weights = [value.name for value in values if value.kind == "parameter" and flag == "--ignore"]
        paths = [*weights, *map(output_name, (*a.outputs, *b.outputs))]
        if not calls and not any(covers_path(pattern, path) for path in paths):
            hint = _suggestion(pattern, _modules(a) | _modules(b))
            raise OnnxdiffError(f"{flag}: {pattern!r} matches no module, operation or output. {hint}")


def _modules(capture: Capture) -> set[str]:
    paths = [module.split(".") for module in {call.place.module for call in capture.calls} if module]
    return {".".join(parts[:length]) for parts in paths for length in range(1, len(parts) + 1)}


def _suggestion(name: str, known: set[str]) -> str:
    close = get_close_matches(name, sorted(known))
    return f"Did you mean {' or '.join(map(repr, close))}?" if close else "--all lists every region's modules."
