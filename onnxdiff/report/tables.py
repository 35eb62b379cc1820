"""The tables of numbers that the views share, as rows of text."""

from dataclasses import dataclass

from onnxdiff.core.report import Gap, ReportData

_AGREEING = {"argmax": "argmax agrees in", "elements": "equal in"}


@dataclass(frozen=True)
class Table:
    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    """The first cell of each is a name."""


def gap_tables(report: ReportData) -> list[Table]:
    sizes = ("Largest gap", "Mean gap", "Largest value")
    tables = [
        Table("Outputs", ("Output", *sizes, "Agreement"), [(*_cells(x), agreement(x)) for x in report.output_gaps]),
        Table("Layer by layer", ("Layer of a", *sizes), [*map(_cells, report.layer_gaps)]),
    ]
    return [table for table in tables if table.rows]


def step_table(report: ReportData) -> Table:
    rows: list[tuple[str, ...]] = [
        (str(x.step), f"{x.loss_a:.8g}", f"{x.loss_b:.8g}", f"{abs(x.loss_a - x.loss_b):.2g}", f"{x.weight_drift:.2g}")
        for x in report.steps
    ]
    return Table("Losses", ("Step", "Loss of a", "Loss of b", "Gap", "Weight drift"), rows)


def agreement(gap: Gap) -> str:
    return f"{_AGREEING[gap.counted]} {gap.agreeing} of {gap.count}" if gap.counted else ""


def gap_sentence(gap: Gap) -> str:
    if gap.largest is None:
        return "the shapes differ"
    if gap.counted == "elements":
        return agreement(gap)
    sizes = f"largest gap {gap.largest:.2g}, mean {gap.mean:.2g}, in values up to {gap.scale:.3g}"
    return "; ".join(filter(None, [sizes, agreement(gap)]))


def _cells(gap: Gap) -> tuple[str, ...]:
    if gap.largest is None:
        return gap.name, "shapes differ", "", ""
    return gap.name, f"{gap.largest:.2e}", f"{gap.mean:.2e}", f"{gap.scale:.3g}"
