"""Weights that stay in their model, one model at a time, and work that --only saves."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from kits import PADDLE, TORCH, weight

import onnxdiff
from onnxdiff.core.registry import converter_for
from onnxdiff.core.views import View
from onnxdiff.evaluation import audit
from onnxdiff.match.lookup import Lookup
from onnxdiff.recording import in_place, spilling
from onnxdiff.sides import auditing
from onnxdiff.sides.local import LocalSide

X = weight("rows", 4, 64, scale=1)
LARGE = """\
import pathlib, paddle

class Net(paddle.nn.Layer):
    def __init__(self, slope):
        super().__init__()
        with pathlib.Path(__file__).with_name("built").open("a") as log:
            log.write(f"{slope} ")
        self.table = self.create_parameter([2**17, 1024], default_initializer=paddle.nn.initializer.Constant(slope))
        self.table[:8] = paddle.randn([8, 1024])
        self.linear, self.slope = paddle.nn.Linear(1024, 256), slope

    def forward(self, x):
        return paddle.nn.functional.leaky_relu(self.linear(paddle.nn.functional.embedding(x, self.table)), self.slope)

def a():
    with paddle.no_grad():
        return Net(0.1)

def b():
    with paddle.no_grad():
        return Net(0.2)
"""
CRASHING = """\
import os, torch
from onnxdiff.recording import in_place
in_place.MOST_COPIED, in_place.SMALLEST_LEFT = 0, 1024

class Crash(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.tanh())
    backward = staticmethod(lambda context, upstream: os.abort())

class Net(torch.nn.ModuleList):
    def forward(self, x):
        q, k = self[0](x).chunk(2, -1) if len(self) == 1 else (layer(x) for layer in self)
        return (Crash.apply(q) if len(self) == 1 else q.tanh()) * k

def a():
    return Net([torch.nn.Linear(64, 128)])

def b():
    return Net([torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)])
"""


@pytest.fixture
def held(monkeypatch):
    """Small models count as large."""
    monkeypatch.setattr(in_place, "MOST_COPIED", 0)
    monkeypatch.setattr(in_place, "SMALLEST_LEFT", 1024)


def net(kit, seed="", run=lambda s, x: s.second(s.first(x).tanh()), second=None):
    first = kit.linear(weight(f"first{seed}", 64, 64), weight(f"bias{seed}", 64))
    return kit.block(run, first=first, second=kit.linear(weight(f"second{seed}", 64, 64) if second is None else second))


@pytest.mark.parametrize("kits", [(PADDLE, TORCH), (TORCH, PADDLE)])
def test_weights_are_synced_and_trained_through_with_no_copy_on_disk(held, kits, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    stored = []

    def run(s, x):
        stored.extend(path.read_bytes() for path in tmp_path.rglob("*.tensors"))
        return s.second(s.first(x).tanh())

    a, b = net(kits[0], "other", run), net(kits[1], run=run)
    assert onnxdiff.compare(a, b, X, sync_weights=True, backward=True).verdict == "match"
    np.testing.assert_allclose(*(m(k.tensor(X)).detach().numpy() for m, k in zip((a, b), kits, strict=True)), atol=1e-5)
    rows = [matrix[0].tobytes() for matrix in (weight("first", 64, 64), weight("first", 64, 64).T)]
    assert stored and not any(row in data for row in rows for data in stored)


def test_one_wrong_element_of_a_weight_is_found_by_its_digest(held):
    wrong = weight("second", 64, 64)
    wrong[-1, -1] += 0.01
    [finding] = onnxdiff.compare(net(PADDLE, second=wrong), net(TORCH), X).findings
    assert (finding.cause, finding.a.module) == ("weights", "second")


def test_a_fault_before_a_weight_is_judged_without_copying_it(held, monkeypatch):
    monkeypatch.setattr(View, "blocks", lambda view: pytest.fail("a weight was copied"))
    a, b = (
        net(kit, run=lambda s, x, k=kit, y=slope: s.second(k.F.leaky_relu(s.first(x), y)))
        for kit, slope in ((PADDLE, 0.1), (TORCH, 0.2))
    )
    [finding] = onnxdiff.compare(a, b, X).findings
    assert finding.verified and "negative_slope" in finding.message


def write_and_grow(s):
    if not hasattr(s, "third"):
        s.third = torch.nn.Linear(2, 2)
    s.first.weight.mul_(0.5)


@pytest.mark.parametrize(
    ("kit", "write"),
    [
        (PADDLE, lambda s: s.first.weight.__setitem__(0, 0.0)),
        (TORCH, lambda s: s.first.weight.__setitem__(0, 0.0)),
        (PADDLE, lambda s: PADDLE.ops.assign(s.first.weight * 0.5, s.first.weight)),
        (PADDLE, lambda s: setattr(s.first.weight, "data", s.first.weight * 0.5)),
        (TORCH, write_and_grow),
    ],
)
def test_a_weight_that_the_run_writes_to_is_put_back(held, kit, write):
    def run(s, x):
        with kit.ops.no_grad():
            write(s)
        return s.second(s.first(x))

    model = net(kit, run=run)
    before = model.first.weight.detach().numpy().copy()
    assert onnxdiff.compare(model, net(kit, run=run), X).verdict == "match"
    np.testing.assert_array_equal(model.first.weight.detach().numpy(), before)


def test_a_model_that_runs_only_without_gradients_keeps_its_weights(held):
    def run(s, x):
        s.first.weight.mul_(0.5)
        s.second.weight.mul_(0.5)
        return s.second(s.first(x))

    model = net(TORCH, run=run)
    assert onnxdiff.compare(model, net(TORCH, run=run), X).verdict == "match"
    np.testing.assert_array_equal(model.second.weight.detach(), net(TORCH).second.weight.detach())


def test_a_weight_that_changes_behind_the_frameworks_back_earns_no_match(held):
    def scaling():
        model = net(TORCH, run=lambda s, x: (np.multiply(memory, 2, out=memory), s.second(s.first(x)))[1])
        memory = model.first.weight.detach().numpy()
        return model

    report = onnxdiff.compare(scaling(), scaling(), X)
    assert report.verdict == "inconclusive" and "first.weight" in str(report)


def test_only_audits_what_it_names_and_exports_what_is_near(monkeypatch):
    audited = []
    monkeypatch.setattr(auditing, "audit_call", lambda *x: audited.append(x[1]) or audit.audit_call(*x))

    def run(s, x):
        x = s.named(x)
        for _ in range(40):
            x = x * 0.9
        return x.sin()

    a, b = (
        kit.block(run, named=kit.block(lambda s, x, k=kit, y=slope: k.F.leaky_relu(x, y)))
        for kit, slope in ((PADDLE, 0.1), (TORCH, 0.2))
    )
    report = onnxdiff.compare(a, b, X, only="named")
    assert [finding.a.module for finding in report.findings] == ["named"]
    assert 2 <= len(audited) < 40 and report.coverage.opaque_calls == {"a": 0, "b": 0}
    assert report.details["regions"][-1]["b"]["calls"][0]["detail"].startswith("--only")


def test_check_audits_only_what_is_named(monkeypatch):
    audited = []
    monkeypatch.setattr(auditing, "audit_call", lambda *x: audited.append(x[1]) or audit.audit_call(*x))
    report = onnxdiff.check(net(TORCH), X, only="second", backward=True)
    assert report.verdict == "match" and [call.place.module for call in audited] == ["second"]


def test_two_models_that_do_not_fit_together_are_run_one_at_a_time(tmp_path):
    (tmp_path / "large.py").write_text(LARGE)
    names = (f"{tmp_path}/large.py:{side}" for side in "ab")
    report = onnxdiff.compare(*names, np.arange(8)[None], sync_weights=True, max_memory=1.8)
    [finding] = report.findings
    assert finding.cause == "definition" and "leaky_relu" in finding.a.op
    built = (tmp_path / "built").read_text().split()
    assert len(built) > 2 and built[-2:] == ["0.2", "0.1"]


def test_a_model_that_does_not_fit_alone_is_refused_while_it_is_built(tmp_path):
    (tmp_path / "large.py").write_text(LARGE.replace("2**17", "2**18"))
    names = (f"{tmp_path}/large.py:{side}" for side in "ab")
    with pytest.raises(onnxdiff.OnnxdiffError, match=r"one model at a time needs more than the 1\.0 GiB"):
        onnxdiff.compare(*names, np.arange(8)[None], max_memory=1, one_at_a_time=True)
    assert (tmp_path / "built").read_text() == "0.2 "


@pytest.mark.parametrize("kit", [PADDLE, TORCH])
def test_spilled_weights_give_the_same_results_from_their_file(held, kit, tmp_path):
    model, converter = net(kit), converter_for(net(kit))
    before = model(kit.tensor(X)).detach().numpy()
    spilling.SpilledWeights(converter, model, tmp_path / "weights").release()
    np.testing.assert_array_equal(model(kit.tensor(X)).detach().numpy(), before)
    converter.assign(model.second.weight, np.full((64, 64), 7, "f"))
    assert np.count_nonzero(np.fromfile(tmp_path / "weights", "f") == 7) == 64 * 64


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a folder in memory")
def test_weights_are_not_spilled_into_memory(held):
    model = net(TORCH)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, pytest.raises(onnxdiff.OnnxdiffError, match="TMPDIR"):
        spilling.SpilledWeights(converter_for(model), model, Path(folder, "weights"))


def test_a_new_worker_is_given_a_weight_that_was_synced_in_pieces(tmp_path):
    (tmp_path / "crashing.py").write_text(CRASHING)
    names = (f"{tmp_path}/crashing.py:{side}" for side in "ab")
    [finding] = onnxdiff.compare(*names, X, sync_weights=True, backward=True).findings
    assert (finding.cause, finding.side) == ("kernel", "a") and "crashes" in finding.message


def test_one_at_a_time_refuses_live_models():
    with pytest.raises(onnxdiff.OnnxdiffError, match="given by name"):
        onnxdiff.compare(net(PADDLE), net(TORCH), X, one_at_a_time=True)


def test_a_large_batch_is_paired_on_one_sample_and_tried_on_few():
    sizes = []
    x = weight("batch", 8192, 64, scale=1)
    a, b = (
        net(kit, seed, lambda s, x: sizes.append(len(x)) or s.second(s.first(x).tanh()))
        for kit, seed in ((PADDLE, "other"), (TORCH, ""))
    )
    assert onnxdiff.compare(a, b, x, sync_weights=True).verdict == "match"
    assert [size for size in sizes if size > 3] == [8192] * 4  # On each side, one recorded run and one plain one.


@pytest.mark.parametrize(
    "run",
    [
        lambda s, x: s.second(s.first(x.reshape([8192, 64]))),
        lambda s, x: s.second(s.first(x - x.mean(0))),
        lambda s, x: s.second(s.first(x)) if len(x) > 1 else s.second(x),
    ],
    ids=["fixed batch", "mixed samples", "another path"],
)
def test_a_model_that_one_sample_does_not_speak_for_still_matches(run):
    x = weight("batch", 8192, 64, scale=1)
    report = onnxdiff.compare(net(PADDLE, "other", run), net(TORCH, run=run), x, sync_weights=True)
    assert (report.verdict, report.notes) == ("match", ()), report


def layers(kit, between):
    def run(s, x):
        for number in range(6):
            x = between(kit, getattr(s, f"l{number}")(x).tanh(), number)
        return x

    return kit.block(run, **{f"l{number}": kit.linear(weight(f"l{number}", 64, 64)) for number in range(6)})


def swish(kit, x):
    return x * x.sigmoid() if kit is PADDLE else kit.F.silu(x)


def test_repeated_layers_share_their_search_for_pairs(monkeypatch):
    searches, own = [], Lookup.around
    monkeypatch.setattr(Lookup, "around", lambda *x: searches.append(x) or own(*x))
    report = onnxdiff.compare(*(layers(kit, lambda kit, x, number: swish(kit, x)) for kit in (PADDLE, TORCH)), X)
    assert (report.verdict, report.coverage.regions) == ("match", 18) and len(searches) <= 6


@pytest.mark.parametrize("faulty", [0, 3, 5])
def test_a_fault_in_one_repeat_leaves_the_regions_of_the_others(faulty):
    def between(kit, x, number):
        return swish(kit, x * kit.tensor(np.float32([2 if kit is PADDLE and number == faulty else 1.5])))

    report = onnxdiff.compare(*(layers(kit, between) for kit in (PADDLE, TORCH)), X)
    [finding] = report.findings
    assert sum(region.b[-1].op.endswith("silu") and len(region.b) == 1 for region in report.regions) == 6
    assert sum(region.b[-1].op.endswith("Linear") for region in report.regions[: finding.region]) == faulty + 1


def test_repeated_layers_share_one_replay_of_their_gradients(monkeypatch):
    replays, own = [], LocalSide.differentiate
    monkeypatch.setattr(LocalSide, "differentiate", lambda *x: replays.append(x) or own(*x))
    report = onnxdiff.compare(*(layers(kit, lambda kit, x, number: x) for kit in (PADDLE, TORCH)), X, backward=True)
    assert report.verdict == "match" and len(replays) < 12


@pytest.mark.parametrize("faulty", [0, 4])
def test_a_tie_in_one_repeat_alone_is_found(faulty):
    def at_kink(kit, x, number):
        inner = x - x.detach() * kit.tensor(np.float32([number == faulty]))
        return x + (torch.maximum(inner, torch.zeros(1)) if kit is TORCH else kit.F.relu(inner))

    report = onnxdiff.compare(*(layers(kit, at_kink) for kit in (PADDLE, TORCH)), X, backward=True)
    assert {finding.phase for finding in report.findings} == {"backward"}, report


def test_a_padding_row_that_only_a_later_repeat_looks_up_is_found():
    def fields(embedding):
        return lambda s, *ids: [embedding(x, layer.weight) for x, layer in zip(ids, (s.first, s.second), strict=True)]

    a = net(PADDLE, run=fields(PADDLE.F.embedding))
    b = net(TORCH, run=fields(lambda x, table: TORCH.F.embedding(x, table.T, padding_idx=0)))
    ids = np.arange(1, 65) % 63 + 1
    report = onnxdiff.compare(a, b, (ids, ids - 1), backward=True)
    assert {finding.phase for finding in report.findings} == {"backward"}, report


def test_a_repeat_that_cuts_the_inputs_gradient_is_found():
    def model(kit):
        def run(s, x):
            for number in range(3):
                with kit.ops.set_grad_enabled(kit is TORCH or number < 2):
                    x = x * 0.5
            return s.second(s.first(x))

        return net(kit, run=run)

    report = onnxdiff.compare(model(PADDLE), model(TORCH), X, backward=True)
    assert {finding.phase for finding in report.findings} == {"backward"}, report
