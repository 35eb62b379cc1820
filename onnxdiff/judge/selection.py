"""What `--ignore` and `--only` leave out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase

from onnxdiff.core.capture import Capture
from onnxdiff.core.mode import output_name
from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES
from onnxdiff.errors import OnnxdiffError
from onnxdiff.judge.model_pair import ModelPair


def covers(pattern: str, place: Place) -> bool:
    """A pattern names a module, with everything inside it, or an operation."""
    return covers_path(pattern, place.module) or any(
        fnmatchcase(op, pattern) for op in (place.op, short_name(place.op))
    )


def covers_path(pattern: str, path: str) -> bool:
    return bool(path) and (fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*"))


@dataclass(frozen=True)
class Selection:
    ignore: tuple[str, ...] = ()
    only: tuple[str, ...] = ()

    def leaves_out(self, models: ModelPair, region: Region) -> bool:
        if not (self.ignore or self.only):
            return False
        computing = [call for side in SIDES for call in models.computing(region, side)]
        calls = computing or [*region.a.calls, *region.b.calls]
        return self._refuses(
            lambda pattern: (
                any(covers(pattern, call.place) for call in calls)
                or (region.output is not None and covers_path(pattern, output_name(region.output)))
            )
        )

    def leaves_out_place(self, place: Place | None) -> bool:
        return self._refuses(lambda pattern: place is not None and covers(pattern, place))

    def leaves_out_output(self, path: str) -> bool:
        return self._refuses(lambda pattern: covers_path(pattern, output_name(path)))

    def _refuses(self, names: Callable[[str], bool]) -> bool:
        return any(map(names, self.ignore)) or (bool(self.only) and not any(map(names, self.only)))


def check_selection(a: Capture, b: Capture, pairs: Sequence[tuple[str, str]], selection: Selection) -> None:
    """A typing error in `--pair`, `--ignore` or `--only` must not pass for a hint that was taken."""
    for pair in pairs:
        for side, module, capture in zip("ab", pair, (a, b), strict=True):
            if module not in _modules(capture):
                hint = _suggestion(module, _modules(capture))
                raise OnnxdiffError(f"--pair: no module named {module!r} ran in model {side}. {hint}")
    for flag, pattern in [*(("--ignore", x) for x in selection.ignore), *(("--only", x) for x in selection.only)]:
        calls = any(covers(pattern, call.place) for call in (*a.calls, *b.calls))
        if not calls and not any(covers_path(pattern, output_name(path)) for path in (*a.outputs, *b.outputs)):
            hint = _suggestion(pattern, _modules(a) | _modules(b))
            raise OnnxdiffError(f"{flag}: {pattern!r} matches no module, operation or output. {hint}")


def _modules(capture: Capture) -> set[str]:
    paths = [module.split(".") for module in {call.place.module for call in capture.calls} if module]
    return {".".join(parts[:length]) for parts in paths for length in range(1, len(parts) + 1)}


def _suggestion(name: str, known: set[str]) -> str:
    close = get_close_matches(name, sorted(known))
    return f"Did you mean {' or '.join(map(repr, close))}?" if close else "--all lists every region's modules."
