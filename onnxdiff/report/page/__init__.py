"""The report as one HTML file that needs no network.

The template writes the verdict and the findings, so they can be read where scripts are off. The scripts draw the rest.
"""

from base64 import b64encode
from collections import Counter
from hashlib import sha256
from html import escape
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from onnxdiff.core.report import ReportData
from onnxdiff.report.markdown import table_text
from onnxdiff.report.page.cards import cards
from onnxdiff.report.page.data import MARKS, script_data
from onnxdiff.report.page.summary import summary
from onnxdiff.report.tables import gap_tables, step_table
from onnxdiff.report.wording import headline, location, lone_parameters, place_name, port_remark

__all__ = ["notebook_html", "render"]

_SCRIPTS = ("elements.js", "plots.js", "profile.js", "inspector.js", "folding.js", "search.js", "graphs.js", "main.js")


def render(report: ReportData) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    script = "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    return environment.from_string(_asset("page.html.j2")).render(
        report=report,
        headline=headline(report),
        summary=list(summary(report)),
        findings=cards(report, report.findings),
        notes=cards(report, report.notes),
        unjudged=Counter(x.reason or "no reason is known" for x in report.regions if x.result == "not judged"),
        tables=gap_tables(report),
        step_table=step_table(report),
        table_text=table_text,
        lone_parameters=lone_parameters(report),
        port_remark=port_remark(report),
        marks=MARKS,
        location=location,
        place_name=place_name,
        data=script_data(report),
        style=Markup(_asset("page.css")),
        script=Markup(script),
        # The page's policy lets this one script run, and nothing be fetched.
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def notebook_html(report: ReportData) -> str:
    """The page in a frame that shares neither styles nor scripts with the notebook."""
    return (
        '<iframe title="onnxdiff report" sandbox="allow-scripts" '
        'style="width:100%;height:720px;border:1px solid #8884;border-radius:6px;resize:vertical" '
        f'srcdoc="{escape(render(report))}"></iframe>'
    )


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
