"""The page in Chromium, for small models with the faults of real ports, and for each verdict."""

import re
from collections import OrderedDict

import numpy as np
import paddle
import pytest
import torch

import onnxdiff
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
    assert re.search(r"Differences in .*output \([\d.]+ apart", page.inner_text("#summary"))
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
    assert "The 3 findings are of one kind." in page.inner_text("#summary")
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
