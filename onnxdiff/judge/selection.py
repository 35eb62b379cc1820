"""What `--ignore` and `--only` leave out."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from onnxdiff.core.operations import short_name
from onnxdiff.core.place import Place
from onnxdiff.core.regions import Region
from onnxdiff.judge.model_pair import SIDES, ModelPair
from onnxdiff.match.outputs import output_name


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

    def leaves_out_output(self, path: str) -> bool:
        return self._refuses(lambda pattern: covers_path(pattern, output_name(path)))

    def _refuses(self, names: Callable[[str], bool]) -> bool:
        return any(map(names, self.ignore)) or (bool(self.only) and not any(map(names, self.only)))
