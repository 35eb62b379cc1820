"""One run of `compare`, as the function or the command asked for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnxdiff.commands.samples import Samples, on_each
from onnxdiff.core.files import check_outputs
from onnxdiff.core.inputs import Inputs, plain
from onnxdiff.core.mode import EVAL_ONLY, Mode
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.file_sides import mode_for
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.subject import Subject

if TYPE_CHECKING:
    from onnxdiff.commands.acceptance.policy import Policy
    from onnxdiff.core.report import Report


@dataclass(frozen=True)
class Options:
    sync_weights: bool = False
    pairs: tuple[tuple[str, str], ...] = ()
    ignore: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    mode: Mode = EVAL_ONLY
    repeat: int = 0
    save_onnx: Path | None = None
    save_weights: Path | None = None
    reproducers: Path | None = None
    details: bool = False
    """Gather what only the HTML page shows."""
    policy: "Policy | None" = None


@dataclass(frozen=True)
class Comparison:
    a: Subject
    b: Subject
    inputs: Inputs
    options: Options = Options()
    samples: Samples = field(default_factory=dict)
    timeout: float | None = None
    verbose: bool = False

    def check(self, *, reports: Sequence[Path] = (), read: Sequence[Path] = ()) -> None:
        """Refuse now what would otherwise fail after the long work."""
        options = self.options
        if options.save_weights and not options.sync_weights:
            raise OnnxdiffError("Saving weights writes A's checkpoint after the sync. Add --sync-weights.")
        if options.repeat < 0:
            raise OnnxdiffError(f"--repeat {options.repeat} is out of range. Give 1 or more.")
        if options.reproducers and len(self.samples) > 1:
            raise OnnxdiffError("Reproducers are written for one input. Give that one with --input.")
        exported = [side.name for side in (self.a, self.b) if side.kind in ("onnx", "paddle program")]
        if exported and options.mode.train:
            raise OnnxdiffError(f"{exported[0]} runs in the mode that it was exported in. Leave out --train.")
        if self.a.kind == self.b.kind and self.a.kind in ("series", "log"):
            self._refuse_live_options()
        graphs = [options.save_onnx / f"{side}.onnx" for side in "ab"] if options.save_onnx else []
        check_outputs(
            [*reports, *graphs, *filter(None, [options.save_weights])],
            [*filter(None, [options.save_onnx, options.reproducers])],
            read=[*read, *self.a.files, *self.b.files],
        )

    def run(self, progress: Callable[[str], None]) -> "Report":
        policy = self.options.policy
        if not self.samples and self.a.kind not in ("series", "log"):
            # Reproducers are numbered by the findings that are left, so the pipeline applies the policy itself.
            return self._report(self.options, progress)
        report = self._report(replace(self.options, policy=None), progress)
        return policy.apply(report) if policy else report

    def _report(self, options: Options, progress: Callable[[str], None]) -> "Report":
        if self.a.kind == self.b.kind == "log":
            from onnxdiff.judge.log_comparison import compare_logs

            return compare_logs(self.a.model.path, self.b.model.path)
        if self.a.kind == self.b.kind == "series":
            from onnxdiff.commands.series import compare_series

            return compare_series(self.a.model.path, self.b.model.path, options=options, progress=progress)
        subjects, names = {"a": self.a, "b": self.b}, (self.a.name, self.b.name)
        options = replace(options, mode=mode_for(subjects.values(), options.mode))
        inputs = next(iter(self.samples.values())) if self.samples else plain(self.inputs)
        with open_sides(subjects, inputs, timeout=self.timeout, verbose=self.verbose, mode=options.mode) as (a, b):
            progress("Loading the models")
            # The engine is imported only now, while the workers import their frameworks.
            from onnxdiff.commands.compare import compare_sides
            from onnxdiff.judge.training.modes import handed_over_notes

            report = on_each(
                self.samples, (a, b), lambda: compare_sides(a, b, names=names, options=options, progress=progress)
            )
        return replace(report, notes=(*report.notes, *handed_over_notes(self.a.model, self.b.model, options.mode)))

    def _refuse_live_options(self) -> None:
        options, is_log = self.options, self.a.kind == "log"
        given = {
            "--input": self.inputs.args or self.inputs.kwargs or self.samples,
            "--sync-weights": options.sync_weights,
            "--save-onnx": options.save_onnx,
            "--reproducers": options.reproducers,
            "--repeat": options.repeat,
            "--backward": options.mode.differentiates,
            "--pair": is_log and options.pairs,
            "--ignore": is_log and options.ignore,
            "--only": is_log and options.only,
        }
        if flag := next((flag for flag, value in given.items() if value), None):
            raise OnnxdiffError(f"{flag} does not apply to two {'logs' if is_log else 'series'}. Leave it out.")
