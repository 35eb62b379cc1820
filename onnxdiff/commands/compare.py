"""The pipeline of `compare`: capture, audit, match, judge, report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from onnxdiff.commands.plan import Options
from onnxdiff.core.capture import Capture
from onnxdiff.core.graph import Graph
from onnxdiff.core.mode import LOSS
from onnxdiff.core.report import Report, SideName
from onnxdiff.errors import OnnxdiffError
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.judge.assembly import assemble
from onnxdiff.judge.devices.kernels import with_kernel_names
from onnxdiff.judge.devices.repeats import repeat_notes
from onnxdiff.judge.devices.settings import setting_notes
from onnxdiff.judge.forward import judge_forward
from onnxdiff.judge.model_pair import SIDES, ModelPair
from onnxdiff.judge.selection import Selection
from onnxdiff.judge.training.phases import judge_training
from onnxdiff.match.outputs import OutputPair, pair_outputs
from onnxdiff.match.selection import check_selection
from onnxdiff.match.transfer import TransferredWeights, differing
from onnxdiff.match.walk import find_regions
from onnxdiff.match.weights import Pairing, pair_weights
from onnxdiff.reference.whole_graph import save_whole_graph
from onnxdiff.sides.side import Side, both


@dataclass(frozen=True)
class _Paired:
    outputs: list[OutputPair]
    a: Graph
    b: Graph
    weights: Pairing


def compare_sides(
    a: Side, b: Side, *, names: tuple[str, str], options: Options, progress: Callable[[str], None]
) -> Report:
    sides: dict[SideName, Side] = {"a": a, "b": b}
    selection = Selection(options.ignore, options.only)
    progress("Running and exporting both models")
    capture_a, capture_b = both(a.trace if options.sync_weights else a.capture, b.capture)
    if (LOSS in capture_a.outputs) != (LOSS in capture_b.outputs):
        raise OnnxdiffError("Only one side has a loss. Give both a loss(output, label), or neither.")
    check_selection(capture_a, capture_b, options.pairs, selection)
    paired = _pair(capture_a, capture_b, options)

    def sync_and_audit() -> Evaluator:
        if not options.sync_weights:
            return Evaluator(capture_a, a.audit(), a.replay)
        a.load_weights(TransferredWeights(differing(paired.weights.pairs, capture_a, capture_b), capture_a, capture_b))
        return Evaluator(a.capture(), a.audit(), a.replay)

    progress("Auditing every call against ONNX Runtime")
    side_a, side_b = both(sync_and_audit, lambda: Evaluator(capture_b, b.audit(), b.replay))
    if options.sync_weights:
        paired = _pair(side_a.capture, capture_b, options)
    progress("Matching the graphs")
    regions = find_regions(paired.a, paired.b, (side_a, side_b), paired.weights, paired.outputs, options.pairs)
    models = ModelPair({"a": side_a, "b": side_b}, {"a": paired.a, "b": paired.b}, regions, paired.weights.pairs)
    judgement = judge_forward(models, selection, progress)
    judgement, steps = judge_training(models, judgement, sides, paired.outputs, options.mode, progress)
    if options.save_weights:
        a.save_weights(options.save_weights)
    if options.save_onnx:
        progress("Writing the ONNX graphs")
        _save_graphs({"a": side_a.capture, "b": capture_b}, options.save_onnx)
    report = assemble(models, judgement, paired.outputs, names, selection, synced=options.sync_weights)
    report = _with_devices(replace(report, steps=steps), sides, models, options.repeat, progress)
    if options.policy:
        report = options.policy.apply(report)
    if options.details:
        from onnxdiff.judge.details import region_details

        report = replace(report, details=region_details(models, judgement))
    if options.reproducers:
        from onnxdiff.reproducers.writing import write_reproducers

        differentiate = {name: side.differentiate for name, side in sides.items()}
        report = write_reproducers(models, judgement, report, options.reproducers, progress, differentiate, sides)
    return report


def _with_devices(
    report: Report, sides: Mapping[SideName, Side], models: ModelPair, repeat: int, progress: Callable[[str], None]
) -> Report:
    said = [*setting_notes(*(models.sides[side].capture for side in SIDES))]
    for side in SIDES if repeat else ():
        progress(f"Repeating the calls of side {side}")
        said += repeat_notes(sides[side], models.sides[side], side, repeat)
    unsteady = [each for each in said if each.cause == "kernel"]
    report = replace(
        report,
        verdict="mismatch" if unsteady else report.verdict,
        findings=(*unsteady, *report.findings),
        notes=(*(each for each in said if each.cause != "kernel"), *report.notes),
    )
    return with_kernel_names(report, sides, models.sides)


def _pair(a: Capture, b: Capture, options: Options) -> _Paired:
    outputs = pair_outputs(a, b)
    shared = [(pair.a, pair.b) for pair in outputs if pair.a is not None and pair.b is not None]
    graph_a, graph_b = Graph(a, (value for value, _ in shared)), Graph(b, (value for _, value in shared))
    return _Paired(outputs, graph_a, graph_b, pair_weights(graph_a, graph_b, options.pairs))


def _save_graphs(captures: Mapping[SideName, Capture], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for side in SIDES:
        save_whole_graph(captures[side], folder / f"{side}.onnx")
