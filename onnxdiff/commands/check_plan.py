"""One run of `check`, as the function or the command asked for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnxdiff.commands.samples import Samples, on_each
from onnxdiff.core.files import check_outputs
from onnxdiff.core.inputs import Inputs, plain
from onnxdiff.core.mode import EVAL_ONLY, LABEL, Mode
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.file_sides import mode_for
from onnxdiff.sides.names import StoredSource
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.subject import Subject

if TYPE_CHECKING:
    from onnxdiff.commands.acceptance.policy import Policy
    from onnxdiff.core.report import Report


@dataclass(frozen=True)
class Check:
    model: Subject
    inputs: Inputs
    policy: "Policy"
    mode: Mode = EVAL_ONLY
    reference: Path | None = None
    update_reference: bool = False
    only: tuple[str, ...] = ()
    repeat: int = 0
    compiled: bool = False
    backend: str | None = None
    reproducers: Path | None = None
    samples: Samples = field(default_factory=dict)
    timeout: float | None = None
    verbose: bool = False

    def refuse_mistakes(self, *, reports: Sequence[Path] = (), read: Sequence[Path] = ()) -> None:
        """Refuse now what would otherwise fail after the long work."""
        if self.update_reference and not self.reference:
            raise OnnxdiffError("--update-reference needs the name of the reference. Add --reference golden.")
        if self.backend and not self.compiled:
            raise OnnxdiffError("--backend names the compiler of --compiled. Add that, or leave the backend out.")
        if self.repeat < 0:
            raise OnnxdiffError(f"--repeat {self.repeat} is out of range. Give 1 or more.")
        if self.model.kind and (self.compiled or self.repeat):
            raise OnnxdiffError(f"--compiled and --repeat need a live model, and {self.model.name} is a stored one.")
        if self.reproducers and len(self.samples) > 1:
            raise OnnxdiffError("Reproducers are written for one input. Give that one with --input.")
        if self.model.kind not in (None, "capture") and self.mode.train:
            raise OnnxdiffError(f"{self.model.name} runs in the mode that it was exported in. Leave out --train.")
        files, folders = list(reports), [*filter(None, [self.reproducers])]
        read = [*read, *self.model.files]
        if golden := self._golden:
            self._check_reference(golden)
            if not self.update_reference:
                read += golden.files
            else:
                (files if golden.kind == "onnx" else folders).append(golden.model.path)
            if inside := [x for x in (*reports, *filter(None, [self.reproducers])) if _is_within(x, golden.model.path)]:
                raise OnnxdiffError(f"{inside[0]} is part of the reference {golden.name}. Choose another name.")
        check_outputs(files, folders, read=read)

    def run(self, progress: Callable[[str], None]) -> "Report":
        subjects, golden = {"a": self.model}, self._golden
        if golden and not self.update_reference:
            subjects["b"] = golden
        inputs, mode = next(iter(self.samples.values()), self.inputs), mode_for(subjects.values(), self.mode)
        if golden and self.update_reference and (lender := self._lender(golden)):
            from onnxdiff.sides.capture_side import inputs_of
            from onnxdiff.storage.reading import read_capture

            inputs, mode = inputs_of(read_capture(lender.model.path)), mode_for([lender], self.mode)
        inputs = plain(inputs)
        with open_sides(subjects, inputs, timeout=self.timeout, verbose=self.verbose, mode=mode) as sides:
            progress("Loading the model")
            # The engine is imported only now, while the worker imports its framework.
            from onnxdiff.commands.check import check_sides

            # Reproducers are numbered by the findings that are left, so the pipeline applies the policy itself.
            at_once = len(self.samples) <= 1
            plan = replace(self, inputs=inputs, policy=self.policy if at_once else type(self.policy)())
            report = on_each(self.samples, sides, lambda: check_sides(sides, plan, mode, progress))
        return report if at_once else self.policy.apply(report)

    @property
    def _golden(self) -> Subject | None:
        if self.reference is None:
            return None
        is_graph = self.reference.suffix.lower() == ".onnx"
        return Subject(StoredSource(str(self.reference), self.reference, "onnx" if is_graph else "capture"))

    def _lender(self, golden: Subject) -> Subject | None:
        """The capture whose inputs and mode an update keeps."""
        if self.model.kind == "capture":
            return self.model
        given = self.inputs.args or self.inputs.kwargs or self.samples
        return golden if not given and golden.kind == "capture" and golden.model.path.exists() else None

    def _check_reference(self, golden: Subject) -> None:
        from onnxdiff.storage.writing import check_destination

        path = golden.model.path
        if self.model.kind and path.resolve() == self.model.model.path.resolve():
            raise OnnxdiffError(f"{path} is both the model and the reference. Name the model's file.")
        if len(self.samples) > 1 and (self.update_reference or golden.kind == "capture"):
            raise OnnxdiffError("A reference holds the run on one input. Give that one with --input.")
        labelled = any(LABEL in each.kwargs for each in (self.inputs, *self.samples.values()))
        if golden.kind == "onnx" and (mode_for([self.model], self.mode).train or labelled):
            raise OnnxdiffError(f"{path} holds no train mode and no loss. Name a folder, and it becomes a capture.")
        if self.update_reference and golden.kind == "capture":
            check_destination(path)
        elif not self.update_reference and not path.exists():
            raise OnnxdiffError(f"The reference {path} does not exist. Write it first, with --update-reference.")
        elif golden.kind == "capture" and not path.is_dir():
            raise OnnxdiffError(f"{path} is no reference. Name a capture's folder or an .onnx file.")


def _is_within(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())
