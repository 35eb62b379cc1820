"""The page in Chromium, for small models with the faults of real ports, and for each verdict."""

import re
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import paddle
import pytest
import torch

import onnxdiff
from onnxdiff.core.report import Gap
from onnxdiff.report.junit import to_junit
from onnxdiff.report.markdown import to_markdown

X = np.random.default_rng(0).standard_normal((4, 6, 6), dtype=np.float32)
LONG = "a_container_whose_name_is_far_too_long_to_fit_into_one_row_of_the_graphs"


class PaddleAttention(paddle.nn.Layer):
    def forward(self, x):
        return x.sin()


class TorchAttention(torch.nn.Module):
    def forward(self, x):
        return x.sin() * self.gain


class PaddlePort(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        nn = paddle.nn
        self.layers = nn.LayerList(nn.Sequential(("fc", nn.Linear(6, 6)), ("attn", PaddleAttention())) for _ in "abc")
        self.last = nn.Linear(6, 6, bias_attr=False)
        self.head = nn.Linear(6, 6)
        self.dropout = nn.Dropout(0.2, mode="downscale_in_infer")
        self.flatten = nn.Flatten()
        self.add_sublayer(LONG, nn.Sequential(("the_end", nn.Linear(36, 3))))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        x = self.last(x.cos())
        x = self.flatten(self.dropout(self.head(x.tanh())))
        return getattr(self, LONG)(x)


class TorchPort(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.layers = nn.ModuleList(
            nn.Sequential(OrderedDict(fc=nn.Linear(6, 6), attn=TorchAttention())) for _ in "abc"
        )
        for layer, gain in zip(self.layers, (1.5, 3.0, 1.5), strict=True):
            layer.attn.gain = torch.tensor(gain)
        self.last = nn.Linear(6, 6)
        self.head = nn.Linear(6, 6)
        self.flatten = nn.Flatten()
        self.classifier = nn.Linear(36, 3)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        x = self.last(x.cos())
        return self.classifier(self.flatten(self.head(x.tanh())))


@pytest.fixture(scope="module")
def port():
    torch.manual_seed(0)
    return onnxdiff.compare(PaddlePort(), TorchPort(), X, sync_weights=True)


def text_of(locator):
    return " ".join(locator.inner_text().split())


def card_of(page, words):
    return page.locator(".card.finding", has=page.locator("h3", has_text=words))


def test_show_region_names_and_marks_the_blamed_call_and_back_returns(visit, port):
    page = visit(port)
    button = card_of(page, "dropout").locator("> .link")
    button.focus()
    before, address = page.evaluate("scrollY"), page.url
    page.keyboard.press("Enter")
    assert page.evaluate("scrollY") != before
    assert text_of(page.locator("#inspector h3")).endswith("dropout (Dropout)")
    assert text_of(page.locator(".row[aria-selected=true] .blamed").first).startswith("Dropout")
    assert text_of(page.locator("#inspector li.blamed").first).startswith("paddle.nn.Dropout")
    page.evaluate("new Promise((done) => { addEventListener('popstate', () => setTimeout(done, 50)); history.back() })")
    assert (page.url, page.evaluate("scrollY")) == (address, before)
    assert button.evaluate("button => button === document.activeElement")


def test_a_missing_bias_is_marked_on_the_line_that_builds_the_layer(visit, port):
    card = card_of(visit(port), "last")
    assert text_of(card.locator(".source .sets")) == "self.last = nn.Linear(6, 6, bias_attr=False)"
    assert "self.last = nn.Linear(6, 6)\n" in card.locator(".source").last.inner_text()
    assert card.locator(".argument.differs code").all_inner_texts() == ["≠no bias", "≠has a bias"]


def test_the_port_is_named_once_and_a_known_difference_by_its_rule(visit, port):
    page = visit(port)
    assert "dropout-downscale" in card_of(page, "dropout").locator(".tag").all_inner_texts()
    for text in (page.inner_text("#findings"), str(port), to_markdown(port)):
        assert text.count("a as the port") == 1 and "dropout-downscale" in text.replace("\\", "")


def test_the_output_is_marked_with_the_gap_that_it_inherits(visit, port):
    page = visit(port)
    assert re.search(r"output \(largest gap (\S+)\)", page.inner_text("#summary"))[1] in page.inner_text(
        "#gaps-section"
    )
    page.check("#troubled")
    page.focus("#tree")
    page.keyboard.press("End")
    row = text_of(page.locator(".row[aria-selected=true]"))
    assert "output" in row and "inherits a gap" in row and "agrees" not in row
    assert "The model returns this as" in page.inner_text("#inspector")


def test_the_worst_repeat_is_quoted(visit, port):
    card = card_of(visit(port), "attn")
    assert "layers.1.attn" in text_of(card.locator("h3")) and "the worst of 3 places" in text_of(card)
    assert port.findings[1].evidence == card.locator("> p.muted").inner_text() != port.findings[0].evidence


def test_a_number_in_a_search_counts_modules_and_not_lines(visit, port):
    page = visit(port)
    page.fill("#search", "layer 1 attn")
    assert page.inner_text("#count").startswith("2 of ")  # its sin and its product
    page.keyboard.press("Enter")
    assert "layers.1.attn" in page.inner_text("#inspector h3")
    page.fill("#search", f"ports.py:{PaddleAttention.forward.__code__.co_firstlineno + 1}")
    assert page.inner_text("#count").startswith("3 of ")


def test_a_search_finds_the_words_of_the_page_and_hides_no_fault(visit, port):
    page = visit(port)
    dropout = next(finding for finding in port.findings if finding.rule)
    for query in ("dropout-downscale", f"region {dropout.region}", "upscale_in_train"):
        page.fill("#search", query)
        assert page.inner_text("#count").startswith("1 of "), query
    page.fill("#search", "layer 1 attention")
    page.keyboard.press("Enter")
    assert text_of(page.locator("#inspector h3")).startswith("✕ layers.1.attn")
    page.fill("#search", "layer 1 fc")
    assert "1 hidden differs" in [text_of(each)[2:] for each in page.locator(".hiding").all() if each.is_visible()]


def test_back_restores_the_selected_region(visit, port):
    page = visit(port)
    before = page.inner_text("#inspector h3")
    card_of(page, "dropout").locator("> .link").click()
    assert page.inner_text("#inspector h3") != before
    page.evaluate("new Promise((done) => { addEventListener('popstate', () => setTimeout(done, 50)); history.back() })")
    assert page.inner_text("#inspector h3") == before


def test_the_line_to_edit_is_marked(visit, port):
    page = visit(port)
    assert "bias_attr=False" in text_of(card_of(page, "last").locator(".edit"))
    assert "self.dropout = " in text_of(card_of(page, "dropout").locator(".edit"))


class PaddleBranches(paddle.nn.Layer):
    def __init__(self, slope):
        super().__init__()
        if slope is None:
            self.act = paddle.nn.ReLU()
        else:
            self.act = paddle.nn.LeakyReLU(slope)

    def forward(self, x):
        for _ in range(12):
            x = self.act(x).cos() - 0.9
        return x


class TorchBranches(torch.nn.Module):
    def __init__(self, steep):
        super().__init__()
        if steep:
            self.act = torch.nn.LeakyReLU(0.5)
        else:
            self.act = torch.nn.LeakyReLU(0.1)

    def forward(self, x):
        for _ in range(12):
            x = self.act(x).cos() - 0.9
        return x


def test_every_red_region_leads_to_its_finding_and_only_branches_that_may_have_run_are_quoted(visit):
    report = onnxdiff.compare(PaddleBranches(0.2), TorchBranches(steep=False), X)
    page = visit(report)
    linked = page.evaluate("regions.filter((x) => x.state === 'fault').map((x) => x.remarks.length)")
    assert len(linked) > len(report.findings) and all(linked)
    for text in (page.inner_text("#findings"), str(report)):
        assert "nn.LeakyReLU(slope)" in text and "nn.ReLU()" not in text and text.count("whichever branch ran") == 1


def test_a_near_tie_leads_with_the_first_place(visit, port):
    regions = [
        replace(x, excess=1e6 + index) if x.result == "definition" else x for index, x in enumerate(port.regions)
    ]
    card = card_of(visit(replace(port, regions=tuple(regions))), "attn")
    assert "layers.0.attn" in text_of(card.locator("h3")) and "the first of 3 places" in text_of(card)


def test_a_table_shows_that_it_has_more_rows_and_copies_them_all(visit, port):
    page = visit(replace(port, output_gaps=tuple(Gap(f"output.{n}", 1.0, 0.5, 2.0) for n in range(20))))
    table = page.locator("#gaps-section details").first
    assert table.locator("td:first-child:visible").count() == 8
    table.get_by_text("Copy as Markdown").click()
    page.evaluate("document.body.append(document.createElement('textarea'))")
    page.focus("textarea")
    page.keyboard.press("Control+V")
    assert page.input_value("textarea").endswith("| `output.19` | 1.00e+00 | 5.00e-01 | 2 |  |")
    table.get_by_text("Show all 20 rows").click()
    assert table.locator("td:first-child:visible").count() == 20


def test_labels_stay_readable_in_a_narrow_window(visit, port):
    page = visit(port)
    page.set_viewport_size({"width": 1024, "height": 800})
    try:
        page.click("#unfold")
        widths = page.locator(".row span.tail").evaluate_all("all => all.map((x) => x.clientWidth)")
        assert widths and min(widths) > 100
    finally:
        page.set_viewport_size({"width": 1280, "height": 800})


def test_a_long_label_keeps_its_end(visit, port):
    page = visit(port)
    page.fill("#search", "the_end")
    label = page.locator(".row .tail", has_text=f"{LONG}.the_end").last
    room, words = label.bounding_box(), label.locator("bdi").bounding_box()
    assert words["x"] < room["x"] and words["x"] + words["width"] == pytest.approx(room["x"] + room["width"], abs=1)


def test_training_says_what_agrees_and_shows_the_buffers_that_differ(visit):
    a = paddle.nn.Sequential(*(paddle.nn.BatchNorm1D(6) for _ in "abc"))
    b = torch.nn.Sequential(*(torch.nn.BatchNorm1d(6) for _ in "abc"))
    page = visit(onnxdiff.compare(a, b, X, sync_weights=True, train=True, backward=True))
    assert "1 finding at 3 places" in page.inner_text("header")
    assert any("gradients" in line for line in page.locator("#summary .agrees").all_inner_texts())
    assert text_of(page.locator("#inspector .opinions tr").first).startswith("their buffers ✕ differ")


def linears(**options):
    torch.manual_seed(0)
    return onnxdiff.compare(paddle.nn.Linear(6, 6), torch.nn.Linear(6, 6), X, sync_weights=True, **options)


def test_a_match_with_optimizer_steps(visit):
    optimizers = (
        lambda model: paddle.optimizer.SGD(0.01, parameters=model.parameters()),
        lambda model: torch.optim.SGD(model.parameters(), 0.01),
    )
    page = visit(linears(steps=3, optimizer=optimizers))
    assert text_of(page.locator("h1")) == "✓ Match" and page.locator(".card.finding, .row.fault").count() == 0
    lines = page.locator("#summary li")
    assert lines.count() == page.locator("#summary .agrees").count()
    assert all(word in page.inner_text("#summary") for word in ("output", "gradients", "update"))
    assert page.locator("#steps .plot .points.agrees").first.get_attribute("d").count("M") == 3
    assert page.locator("#steps-section td:last-child").all_inner_texts() == ["yes"] * 3


def test_steps_that_differ_are_said_under_the_verdict(visit, trained):
    page = visit(trained)
    assert any("update" in line for line in page.locator("#summary .fault").all_inner_texts())


def test_inconclusive_says_what_is_unknown_and_why_in_every_view(visit):
    class Closed(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x), lambda: x

    model = Closed(6, 6)
    report = onnxdiff.compare(model, model, X)
    unknown = next(entry for entry in report.observations if entry.status == "unknown")
    page = visit(report)
    assert text_of(page.locator("h1")) == "? Inconclusive"
    assert unknown.name in (line := text_of(page.locator("#summary .doubt").first)) and unknown.doubt in line
    assert "**Unknown:**" in to_markdown(report) and f"unknown: {unknown.name}" in to_junit(report)
