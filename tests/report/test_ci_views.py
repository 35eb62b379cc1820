import json
from dataclasses import replace
from importlib.resources import files
from typing import get_args
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt

from onnxdiff.core.place import Place
from onnxdiff.core.report import Cause, Coverage, Finding, RegionResult, SideSummary
from onnxdiff.report.junit import to_junit
from onnxdiff.report.markdown import to_markdown
from onnxdiff.report.model import Report
from onnxdiff.report.reading import from_json

SCHEMA = json.loads(files("onnxdiff.report").joinpath("schema.json").read_text())
PLACE = Place("块`<b>\x1b", "paddle.nn.GroupNorm", "net.py", 20)
FINDING = Finding("kernel", "<script> *x* [a](b) ]]> \x00\n# two\n1. three", PLACE, side="a", fix="Mend it.", region=0)
REPORT = Report(
    "mismatch",
    (FINDING, replace(FINDING, a=replace(PLACE, line=21))),
    (Finding("rounding", "A floor magnifies it."),),
    Coverage(2, 1, 1, calls={"a": 2}, unpaired_parameters={"a": ("w",)}),
    (
        RegionResult((PLACE,), (), "kernel", float("inf"), 0.5),
        RegionResult((PLACE,), (), "not judged", reason="opaque"),
    ),
    {"a": SideSummary("net", {"framework": "paddle", "version": "3.3.1", "device": "cpu"})},
)


def test_junit_has_a_failure_for_each_finding():
    [suite] = ElementTree.fromstring(to_junit(REPORT).encode())
    assert [suite.get(total) for total in ("tests", "failures", "errors", "skipped")] == ["4", "3", "0", "1"]
    assert len({case.get("name") for case in suite}) == 4
    assert suite[1].get("line") == "20" and "<script>" in suite[1].find("failure").text


@pytest.mark.parametrize(("verdict", "errors"), [("match", "0"), ("inconclusive", "1")])
def test_junit_passes_only_a_match(verdict, errors):
    [suite] = ElementTree.fromstring(to_junit(replace(REPORT, verdict=verdict, findings=())).encode())
    assert (suite.get("failures"), suite.get("errors")) == ("0", errors)


def test_markdown_keeps_users_text_as_text():
    html = MarkdownIt().render(to_markdown(REPORT))
    assert html.startswith("<h3>onnxdiff: mismatch</h3>") and html.count("Mend it.") == 1
    assert "&lt;script&gt; *x* [a](b)" in html and "<code>块`&lt;b&gt;" in html
    assert not any(tag in html for tag in ("<script", "<b>", "<em>", "<a ", "<h1", "<ol"))


def test_json_is_read_back_whatever_fields_it_gains():
    document = {**json.loads(REPORT.to_json()), "later": [1]}
    jsonschema.validate(document, SCHEMA)
    assert from_json(json.dumps(document)) == REPORT


@pytest.mark.parametrize("change", [{"format": 2}, {"verdict": "fine"}, {"findings": [{"cause": 3}]}, {"notes": 1}])
def test_the_reader_and_the_schema_refuse_the_same(change):
    document = {**json.loads(REPORT.to_json()), **change}
    assert not jsonschema.Draft202012Validator(SCHEMA).is_valid(document)
    with pytest.raises(ValueError):
        from_json(json.dumps(document))


def test_the_schema_knows_every_cause():
    assert tuple(SCHEMA["$defs"]["Finding"]["properties"]["cause"]["enum"]) == get_args(Cause)
