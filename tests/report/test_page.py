"""The HTML page in Chromium."""

from dataclasses import replace

import numpy as np
import pytest

import onnxdiff
from onnxdiff.commands.joining import joined
from onnxdiff.commands.skeleton import report_of
from onnxdiff.core.claims import CALLS
from onnxdiff.core.place import Place
from onnxdiff.core.report import Coverage, Finding, RegionResult, SideSummary, StepResult
from onnxdiff.core.result import Result, observed
from onnxdiff.report.model import Report
from onnxdiff.report.page import render

HOSTILE = "</script><script>window.injected = true</script><img src=x onerror='injected = 1'><!-- \"卷积\" &amp;"
SIDE = SideSummary("net", {"framework": "paddle"})


def selected(page):
    return page.inner_text("#inspector h3").split("\n")[-1]


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def rows(page):
    return [" ".join(text.split()) for text in page.locator(".row").all_inner_texts()]


def points(page, plot, state):
    """How many points of a state the first panel of a plot has."""
    return page.locator(f"#{plot} .plot .points.{state}").first.get_attribute("d").count("M")


def test_the_verdict_and_findings_come_first_with_source_arguments_and_fix(visit, trained):
    page = visit(trained)
    assert page.locator("h1, h2").all_inner_texts()[:4] == ["✕\nMismatch", "Findings", "Gaps", "Along the network"]
    card = page.locator("#finding-1")
    assert [text.split("#")[0].strip() for text in card.locator(".blamed").all_inner_texts()] == [
        "x = self.pool(self.first(x))"
    ] * 2
    assert "self.pool = paddle.nn.AvgPool2D(3" in card.inner_text()
    a, b = card.locator(".argument.differs code").all()
    assert (a.inner_text(), b.inner_text()) == ("≠exclusive=True", "≠count_include_pad=True")
    assert a.bounding_box()["y"] == b.bounding_box()["y"]
    assert "exclusive=False" in card.locator(".fix").inner_text()
    assert "池化 </script><script>window.injected" in card.inner_text()
    assert page.evaluate("window.injected") is None


def test_each_phase_plots_its_own_fault(visit, trained):
    page = visit(trained)
    assert [points(page, plot, "fault") for plot in ("forward", "gradients", "steps")] == [1, 1, 2]
    for plot in ("forward", "gradients", "steps"):
        bound = page.locator(f"#{plot} .bound").bounding_box()["y"]
        fault = page.locator(f"#{plot} .plot .points.fault").first.bounding_box()
        assert fault["y"] + fault["height"] < bound
        assert page.locator(f"#{plot} .trace").count() == 1
    fault = page.locator("#gradients .plot .points.fault").first
    fault.scroll_into_view_if_needed()
    box = fault.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    assert "their gradients\t✕ differ" in page.inner_text("#inspector")
    assert "a against b\t✓ agree" in page.inner_text("#inspector")


def test_a_click_shows_three_opinions_a_histogram_and_a_map(visit, trained):
    page = visit(trained)
    page.click(".row.agrees >> nth=0")
    assert selected(page) == "first (Linear)"
    page.click(".row:has-text('AvgPool2D')")
    opinions = page.locator(".opinion").all_inner_texts()
    assert opinions == ["✓ agrees", "✓ agrees", "✕ differ"]
    assert page.locator(".histogram .outside").count() > 0
    assert page.locator(".maps svg >> nth=0").locator(".outside").count() == 6 * 6 - 4 * 4
    page.click("#inspector >> text=Read finding 1")
    assert page.evaluate("document.activeElement.parentElement.id") == "finding-1"


def deep(trained, count=5000, faults=(1234, 4321)):
    """Blocks of ten calls in stages of ten blocks, each call with the details of a real one."""
    paths = [f"stage{n // 100}.block{n // 10 % 10}.layer{n % 10}" for n in range(count)]
    places = [Place(path, "nn.Linear", "net.py", n % 10 + 1) for n, path in enumerate(paths)]
    regions = [
        RegionResult((place,), (place,), *(("weights", 1e3) if n in faults else ("rounding", 0.3)), 1e-7 * (n + 1))
        for n, place in enumerate(places)
    ]
    real = trained.details["regions"][0]
    details = [{**real, **{s: {**real[s], "feeds": [n - 1] if n else []} for s in "ab"}} for n in range(count)]
    return Report(
        "mismatch",
        tuple(Finding("weights", f"Weight {n} differs.", places[n], places[n], region=n) for n in faults),
        (),
        Coverage(count, count),
        tuple(regions),
        trained.sides,
        details={"regions": details, "arguments": trained.details["arguments"]},
    )


def test_five_thousand_calls_are_folded_searched_and_walked_by_keyboard(visit, trained):
    text = render(deep(trained))
    assert len(text.encode()) < 10e6
    page = visit(text)
    assert selected(page) == "stage12.block3.layer4 (Linear)"
    assert any("▸ stage11 100 regions ✓ all agree" in row for row in rows(page))

    press(page, "/")
    page.keyboard.type("stage7.block2")
    assert page.inner_text("#count") == "10 of 5,000 regions"
    press(page, "Enter", "ArrowDown")
    assert selected(page) == "stage7.block2.layer1 (Linear)"
    press(page, "ArrowLeft", "ArrowLeft")
    assert len(rows(page)) == 2
    press(page, "n", "n")
    assert selected(page) == "stage43.block2.layer1 (Linear)"
    assert "✕ weights" in page.inner_text(".row[aria-selected=true]").replace("\n", " ")

    page.click("#unfold")
    page.focus("#tree")
    press(page, "End")
    assert selected(page) == "stage49.block9.layer9 (Linear)"
    assert page.evaluate("document.querySelectorAll('*').length") < 2000

    page.check("#troubled")
    assert sum("weights" in row for row in rows(page)) == 2 and len(rows(page)) == 6
    page.fill("#search", "no such layer")
    assert rows(page) == []
    page.focus("#forward .plot")
    press(page, "p", "ArrowRight")
    assert selected(page) == "stage43.block2.layer2 (Linear)"


def test_tab_reaches_every_control_and_results_need_no_colour(visit, trained):
    page = visit(trained)
    reached = set()
    for _ in range(page.locator("button, summary, input, [tabindex='0'], pre").count()):
        press(page, "Tab")
        reached.add(page.evaluate("document.activeElement.id || document.activeElement.className"))
    assert reached >= {"link scripted", "plot", "search", "troubled", "unfold", "fold", "tree", "inspector"}
    assert all(sum(words in row for words in ("✓ agrees", "✕ definition", "inherits a gap")) == 1 for row in rows(page))
    shapes = [page.get_attribute(f"#forward .caption .{state}", "d") for state in ("agrees", "fault")]
    assert shapes[0] != shapes[1]


def test_names_stay_text(visit):
    place = Place(HOSTILE, HOSTILE, HOSTILE, 1)
    finding = Finding("definition", HOSTILE, place, place, fix=HOSTILE, evidence=HOSTILE, kind="k", region=0)
    regions = (RegionResult((place,), (place,), "definition"), RegionResult((place,), (), "not judged", reason=HOSTILE))
    side = SideSummary(HOSTILE, {"framework": HOSTILE, HOSTILE: HOSTILE})
    coverage = Coverage(2, 1, 1, unpaired_parameters={"a": (HOSTILE,)})
    page = visit(Report("mismatch", (finding, finding), (finding,), coverage, regions, {"a": side, "b": side}))
    assert page.locator("script").count() == 2 and page.locator("img").count() == 0
    assert page.evaluate("window.injected") is None
    assert HOSTILE in page.title() and page.inner_text("#finding-1 .message") == HOSTILE
    assert HOSTILE in selected(page) and HOSTILE in rows(page)[-1]
    page.fill("#search", "卷积 judged")
    assert page.inner_text("#count") == "1 of 2 regions"


def one_side(**_):
    place = Place("norm", "paddle.nn.GroupNorm", "net.py", 3)
    regions = (
        RegionResult((place,), (), "kernel", float("inf")),
        RegionResult((place,), (), "rounding", 0.0, float("nan")),
        RegionResult((), (), "not judged", reason="opaque"),
    )
    finding = Finding("kernel", "Wrong sums.", place, side="a", region=0)
    return Report("mismatch", (finding,), (), Coverage(3, 2, 1), regions, {"a": SIDE})


def logs(folder, **_):
    np.savez(folder / "a.npz", same=np.ones(3), near=np.ones(3), lone=np.ones(3))
    np.savez(folder / "b.npz", same=np.ones(3), near=np.ones(3) + 1e-3)
    return onnxdiff.compare(folder / "a.npz", folder / "b.npz")


def series(trained, **_):
    steps = (StepResult(1, float("nan"), 1.0, float("inf"), None),)
    result = Result(notes=trained.notes, regions=trained.regions, sides=trained.sides) + observed(
        CALLS, trained.findings
    )
    return replace(report_of(joined(dict.fromkeys("01", result), "step")), details=None, steps=steps)


@pytest.mark.parametrize("make", [one_side, logs, series])
def test_reports_without_details(make, visit, trained, tmp_path):
    report = make(trained=trained, folder=tmp_path)
    page = visit(report)
    assert report.findings[0].message in page.inner_text("#finding-1")
    assert page.locator("#forward .plot .points").count() > 0
    page.focus("#tree")
    press(page, "Home", *["ArrowDown"] * len(rows(page)))
    assert f"Region {len(report.regions) - 1}:" in page.inner_text("#inspector")


def test_a_wrong_kernel_is_not_said_to_agree(visit, trained):
    regions = (replace(trained.regions[0], result="kernel", excess=0.0), *trained.regions[1:])
    page = visit(replace(trained, regions=regions))
    assert "a against b\t✕ differ" in page.inner_text("#inspector")


def test_a_report_with_no_region(visit):
    assert "Match" in visit(Report("match", (), (), Coverage(), (), {"a": SIDE})).inner_text("h1")


def test_a_notebook_gets_the_page_in_a_frame_even_if_that_starts_hidden(visit, trained):
    page = visit(f"<!DOCTYPE html><meta charset=utf-8><div hidden>{trained._repr_html_()}</div><p>The next cell</p>")
    page.evaluate("document.querySelector('div').hidden = false")
    frame = page.frame_locator("iframe")
    frame.locator("#forward .plot .points.fault").first.wait_for()
    frame.locator("#finding-2 > .link").click()
    assert "(backward)" in frame.locator("#inspector").inner_text()
    assert page.inner_text("body").strip() == "The next cell"
