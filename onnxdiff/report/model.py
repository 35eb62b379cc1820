"""The report as the API returns it."""

from onnxdiff.core.report import ReportData
from onnxdiff.report.json_view import to_json
from onnxdiff.report.terminal import to_text


class Report(ReportData):
    def to_json(self) -> str:
        """The text that `--json` writes."""
        return to_json(self)

    def __str__(self) -> str:
        return to_text(self)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        from onnxdiff.report.page import notebook_html

        return notebook_html(self)

    def __bool__(self) -> bool:
        raise TypeError('A report has three possible verdicts and no truth value. Test report.verdict == "match".')
