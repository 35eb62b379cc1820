"""A large model's regions are judged from its own backward pass."""

import numpy as np
import pytest
import torch
from kits import PADDLE, TORCH, weight
from paddle.distributed.fleet.utils import recompute
from torch.utils.checkpoint import checkpoint

import onnxdiff
from onnxdiff.sides.local import LocalSide
from onnxdiff.verify.gradients import own_pass

X = weight("rows", 4, 64, scale=1)
SHIFT = np.zeros((4, 64), "f")  # takes the first layer's first row to zero, but for rounding
SHIFT[0] = -(weight("first", 64, 64) @ X[0] + weight("bias", 64))
BOTH_WAYS = pytest.mark.parametrize("kits", [(PADDLE, TORCH), (TORCH, PADDLE)])


@pytest.fixture(autouse=True)
def large(monkeypatch):
    monkeypatch.setattr(own_pass, "LARGE_MODEL", 0)
    monkeypatch.setattr(own_pass, "LARGE_REGION", 0)


@pytest.fixture
def replayed(monkeypatch):
    """The modules of the calls whose backward pass was run again."""
    found, own = set(), LocalSide.differentiate

    def differentiate(side, request):
        found.update(each.call.place.module for each in request.program.instructions)
        return own(side, request)

    monkeypatch.setattr(LocalSide, "differentiate", differentiate)
    return found


def compare(middle, kits=(PADDLE, TORCH), x=X):
    def net(kit):
        layers = {name: kit.linear(weight(name, 64, 64), weight("bias", 64)) for name in ("first", "second")}
        return kit.block(
            lambda s, x: s.second(s.middle(s.first(x))), middle=kit.block(lambda s, x: middle(kit, x)), **layers
        )

    return onnxdiff.compare(*map(net, kits), x, backward=True)


def at_kink(kit, x):
    """Zero, with a subgradient of 0 in Paddle and 0.5 in torch."""
    zero = x - x.detach()
    return torch.maximum(zero, torch.zeros(1)) if kit is TORCH else kit.F.relu(zero)


@BOTH_WAYS
def test_only_the_layer_that_reads_the_input_is_replayed(kits, replayed):
    report = compare(lambda kit, x: kit.F.relu(x).tanh(), kits)
    assert (report.verdict, report.notes, replayed) == ("match", (), {"first"})


@BOTH_WAYS
def test_a_value_that_rounds_across_a_kink_costs_no_further_pass(kits, replayed):
    def middle(kit, x):
        return kit.F.relu((x + 4 - 4 if kit is PADDLE else x) + kit.tensor(SHIFT))

    report = compare(middle, kits)
    assert report.verdict == "match" and "second" not in replayed, report
    assert [note.a.op.rpartition(".")[2] for note in report.notes if note.phase == "backward"] == ["relu"], report


@BOTH_WAYS
def test_a_single_sample_can_be_given_the_other_sides_values(kits, monkeypatch):
    def middle(kit, x):  # The backward pass of tanh needs the very value that is overwritten.
        return kit.F.leaky_relu((x + 4 - 4 if kit is PADDLE else x).tanh())

    monkeypatch.setattr(LocalSide, "gradients", lambda *given: pytest.fail("a second pass was needed"))
    assert compare(middle, kits, X[:1]).verdict == "match"


@BOTH_WAYS
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_hook_is_still_found(kits, activation):
    def middle(kit, x):
        if kit is PADDLE:
            x.register_hook(lambda gradient: gradient * 1.01)
        return getattr(kit.F, activation)(x)

    [finding] = compare(middle, kits).findings
    assert (finding.cause, finding.phase) == ("unexplained", "backward")


def test_a_gap_is_replayed_where_it_is_born():
    [finding] = compare(lambda kit, x: x + at_kink(kit, x)).findings
    assert finding.phase == "backward" and "kink" in finding.message


def test_a_gap_under_a_zero_of_the_upstream_gradient_is_replayed():
    ties = np.zeros((4, 64), "f")
    ties[0, 0] = 1

    def middle(kit, x):
        inner = x - x.detach() * kit.tensor(ties)
        return (torch.maximum(inner, torch.zeros(1)) if kit is TORCH else kit.F.relu(inner)) * kit.tensor(1 - ties)

    assert any("subgradient" in note.message for note in compare(middle).notes)


def test_a_faint_reader_of_a_shared_value_is_replayed():
    def middle(kit, x):
        tied = x - x.detach() * kit.tensor(np.eye(4, 64, dtype="f"))
        return tied + 1e-7 * (torch.maximum(tied, torch.zeros(1)) if kit is TORCH else kit.F.relu(tied))

    assert any("subgradient" in note.message for note in compare(middle).notes)


def test_a_model_that_takes_another_path_the_next_time_is_replayed(replayed):
    runs = []

    def middle(kit, x):
        runs.append(kit)
        if runs.count(kit) > 2:
            x[:1].sum()
        return x.tanh()

    assert compare(middle).verdict == "match" and "second" in replayed


@pytest.mark.parametrize("faulty", [PADDLE, TORCH])
def test_a_block_that_recomputes_something_else_is_found(faulty):
    def middle(kit, x):
        runs = []

        def block(x):
            runs.append(x)
            return (x * len(runs)).tanh()

        if kit is not faulty:
            return block(x)
        return recompute(block, x) if kit is PADDLE else checkpoint(block, x, use_reentrant=True)

    [finding] = compare(middle).findings
    assert (finding.cause, finding.phase) == ("unexplained", "backward")


@pytest.mark.parametrize("kit", [PADDLE, TORCH])
def test_a_compiled_block_takes_its_own_backward_pass(kit, replayed):
    def block(x):
        return x.tanh()

    compiled = (
        torch.compile(block, backend="aot_eager") if kit is TORCH else kit.ops.jit.to_static(block, full_graph=True)
    )
    assert compare(lambda each, x: (compiled if each is kit else block)(x)).verdict == "match" and "second" in replayed


@pytest.mark.parametrize("gain", [0, 1e-6])
@pytest.mark.parametrize("layer", ["tanh", "linear"])
def test_a_region_with_a_dead_or_faint_channel_is_replayed(layer, gain, replayed):
    gains = np.where(np.arange(64) == 3, gain, 1).astype("f")

    def middle(kit, x):
        return (x.tanh() if layer == "tanh" else x @ kit.tensor(weight("inner", 64, 64))) * kit.tensor(gains)

    assert compare(middle).verdict == "match" and replayed == {"first", "middle"}


def test_a_kink_that_no_gradient_passes_gets_no_note():
    report = compare(lambda kit, x: x + kit.F.relu((x + 4 - 4 if kit is PADDLE else x).detach() + kit.tensor(SHIFT)))
    assert report.verdict == "match" and not [note for note in report.notes if note.phase == "backward"], report


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("gain", [0, 1e-6])
def test_a_kernel_that_is_wrong_in_a_channel_that_its_first_use_hides_is_found(gain):
    gains, wrong = (np.where(np.arange(64) == 3, factor, 1).astype("f") for factor in (gain, 2))

    def middle(kit, x):
        first, second = [(x * scale).tanh() for scale in (2, 2)]
        return first * kit.tensor(gains) + second

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("tanh_backward", lambda upstream, y: upstream * (1 - y * y) * torch.from_numpy(wrong), "CPU")
        report = compare(middle)
    assert report.verdict == "mismatch" and {x.b.op.rpartition(".")[2] for x in report.findings} == {"tanh"}, report
