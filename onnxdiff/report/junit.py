"""The report as JUnit XML: a test for the verdict, a failure for each finding, a skip for each part not judged."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from onnxdiff.core.files import shown_path
from onnxdiff.core.report import ReportData
from onnxdiff.core.text import listed, printable
from onnxdiff.report.wording import (
    cause_in_phase,
    doubts,
    headline,
    locations,
    main_place,
    paragraphs,
    place_name,
    unknown_by_reason,
)


def to_junit(report: ReportData) -> str:
    """Test names hold no line numbers, so that a CI server can follow a test from one commit to the next."""
    title = printable(" vs ".join(side.model for side in report.sides.values()))
    suite = Element("testsuite", name=f"onnxdiff {title}")
    seen: Counter[str] = Counter()

    def case(name: str) -> Element:
        seen[name] += 1
        return SubElement(
            suite, "testcase", classname=title, name=printable(name) + f" #{seen[name]}" * (seen[name] > 1)
        )

    verdict = case("verdict")
    if report.verdict != "match":
        kind = "failure" if report.verdict == "mismatch" else "error"
        problem = SubElement(verdict, kind, type=report.verdict, message=f"{report.verdict}: {headline(report)}")
        problem.text = _text(doubts(report))
    SubElement(verdict, "system-out").text = _text(str(report).split("\n"))
    for finding in report.findings:
        place = main_place(finding)
        test = case(f"{cause_in_phase(finding)}: {place_name(place)}")
        if place and place.file:
            test.attrib |= {"file": printable(shown_path(place.file)), "line": str(place.line)}
        failure = SubElement(test, "failure", type=finding.cause, message=printable(finding.message.split("\n")[0]))
        failure.text = _text([*locations(finding), *paragraphs(finding)])
    for region in report.regions:
        if region.result in ("not judged", "ignored"):
            test = case(f"{region.result}: {place_name(next(iter(region.a + region.b), None))}")
            SubElement(test, "skipped", message=printable(region.reason or region.result))
    for reason, names in unknown_by_reason(report).items():
        SubElement(case(f"unknown: {listed(names)}"), "skipped", message=printable(reason))
    for total, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(total, str(len(list(suite.iter(tag)))))
    root = Element("testsuites")
    root.append(suite)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _text(lines: list[str]) -> str:
    """XML has no way to write most control characters."""
    return "\n".join(map(printable, lines))
