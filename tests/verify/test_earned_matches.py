"""Differences that an input hides, that a wide bound excuses, or that lie in a result which is no plain tensor."""

import numpy as np
import paddle
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import onnxdiff

X = np.random.default_rng(0).standard_normal((4, 8), "float32")


class Net(nn.Module):
    """Equal weights each time, around any forward function."""

    def __init__(self, forward, **more):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.norm = nn.Linear(8, 8), nn.Linear(8, 4), nn.LayerNorm(8)
        self.gain, self.run = nn.Parameter(torch.zeros(8)), forward
        nn.init.zeros_(self.norm.weight)
        for name, value in more.items():
            setattr(self, name, value)

    def forward(self, *inputs):
        return self.run(self, *inputs)


class Held:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def compare(a, b, *inputs, **options):
    return onnxdiff.compare(Net(a), Net(b), inputs or X, **options)


def only_finding(report):
    assert len(report.findings) == 1, report
    assert "All of that is rounding" not in str(report)
    return report.findings[0]


COVERS = {
    "argmax": lambda m, h: m.last(h).argmax(1),
    "argmax at once": lambda m, h: h.argmax(1),
    "top two": lambda m, h: m.last(h).topk(2).indices,
    "threshold": lambda m, h: (m.last(h) > 0).float(),
    "zero gain": lambda m, h: 1 + m.gain * h,
    "zero norm": lambda m, h: m.last(m.norm(h)),
    "saturated": lambda m, h: (h + 500).clamp(0, 1) + 1,
    "branch": lambda m, h: m.gain + 1 if m.last(h).abs().mean() > 0 else m.gain,
    "read by Python": lambda m, h: m.gain + 1 if m.last(h).mean().item() < 9 else m.gain,
}


@pytest.mark.parametrize("cover", COVERS)
def test_a_small_fault_is_found_behind_any_cover(cover):
    def network(approximate):
        shift = torch.linspace(-2, 2, 8)
        return lambda m, x: COVERS[cover](m, F.gelu(m.first(x) - 2, approximate=approximate) + shift * 1e-2)

    assert "approximate" in only_finding(compare(network("tanh"), network("none"))).message
    assert compare(network("none"), network("none")).verdict == "match"


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (lambda m, x: m.first(x).softmax(1).argmax(1), lambda m, x: m.first(x).argmax(1)),
        (lambda m, x: m.first(x).sigmoid() > 0.5, lambda m, x: m.first(x) > 0),
        (lambda m, x: (m.first(x) + 3).softmax(1), lambda m, x: m.first(x).softmax(1)),
        (lambda m, x: x + m.gain * F.silu(x), lambda m, x: x + (m.gain * x) * x.sigmoid()),
    ],
    ids=["softmax before argmax", "sigmoid before a threshold", "a shift before softmax", "a zero gain in other order"],
)
def test_another_spelling_still_matches(a, b):
    assert (report := compare(a, b)).verdict == "match", report


def test_a_wide_bound_excuses_no_gap_that_stays_in_float64():
    halves = np.arange(-8, 24, dtype="float32").reshape(4, 8) / 2
    assert "round" in only_finding(compare(lambda m, x: (x + 0.5).floor(), lambda m, x: x.round(), halves)).message


def test_a_gap_that_a_large_offset_dwarfs_is_followed_to_where_it_counts():
    hidden = torch.arange(4)[:, None].expand(4, 8) == 0
    a, b = lambda m, x: (4 * x - 1e7 * hidden).softmax(1), lambda m, x: (4 * x).masked_fill(hidden, -1e7).softmax(1)
    only_finding(compare(a, b))


def test_large_integers_are_equal_or_differ():
    class Next(paddle.nn.Layer):
        def forward(self, x):
            return x + 1

    only_finding(onnxdiff.compare(Next(), nn.Identity(), np.arange(8) + 20_000_000))


@pytest.mark.parametrize("pooled", [False, True])
def test_fully_masked_rows_count_where_they_reach_the_output(pooled):
    keep = torch.ones(6, 6, dtype=torch.bool).tril() & (torch.arange(6) > 0)

    def written_out(m, x):
        y = (x @ x.mT * 8**-0.5 + torch.where(keep, 0.0, torch.finfo().min)).softmax(-1) @ x
        return m.last(m.first(y))[:, :, int(pooled) :]

    def fused(m, x):
        return m.last(m.first(F.scaled_dot_product_attention(x, x, x, attn_mask=keep)))[:, :, int(pooled) :]

    report = compare(written_out, fused, np.random.default_rng(0).standard_normal((2, 1, 6, 8), "float32"))
    assert report.verdict == ("match" if pooled else "mismatch") and "every position is masked" in str(report)


def test_a_table_that_a_cast_of_the_model_rounded_is_named():
    def rotary(dtype):
        model = Net(lambda m, x: (x[:, None].float() * m.frequencies.float()).cos())
        model.register_buffer("frequencies", (0.7 ** torch.arange(8.0)).to(dtype), persistent=False)
        return model

    finding = only_finding(onnxdiff.compare(rotary(torch.float32), rotary(torch.bfloat16), np.arange(3000, 3016)))
    assert (finding.cause, finding.side) == ("precision", "b") and "frequencies" in finding.message


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.last((x.half() * x.sigmoid().half()).float()),
        lambda m, x: m.last(x * x.sigmoid().bfloat16().float()),
        lambda m, x: F.linear(F.silu(x).bfloat16(), m.last.weight.bfloat16(), m.last.bias.bfloat16()).float(),
    ],
    ids=["a product", "a value inside another spelling", "a layer"],
)
def test_a_cast_to_16_bits_on_one_side_does_not_hide_in_its_own_bound(forward):
    finding = only_finding(compare(lambda m, x: m.last(F.silu(x)), forward))
    assert "float16" in finding.message or "half" in finding.message
    assert compare(forward, forward).verdict == "match"


def test_a_mask_loses_nothing_in_16_bits():
    def network(dtype):
        return lambda m, x: (m.first(x) + torch.tensor([0.0, torch.finfo().min] * 4).to(dtype).float()).softmax(1)

    assert (report := compare(network(torch.float32), network(torch.bfloat16))).verdict == "match", report


def test_a_gap_too_faint_to_move_a_jump_is_not_taken_to_cancel():
    a, b = (Net(lambda m, x: m.last(F.gelu(m.first(x))) > 0) for _ in range(2))
    a.first.bias.data[3] += 2e-5
    assert only_finding(onnxdiff.compare(a, b, X)).cause == "weights"


def test_a_hidden_fault_is_put_at_the_first_call_whose_results_differ():
    a, b = lambda m, x: (x - m.first(x)) * m.gain + 1, lambda m, x: (m.first(x) - x) * m.gain + 1
    assert "sub" in only_finding(compare(a, b)).a.op


def test_tensors_and_text_in_objects_are_compared_live_and_from_captures(tmp_path):
    def network(scale, text):
        return lambda m, x: (m.first(x), Held(layers=[Held(keys=x * scale, _seen=scale)], name=text))

    assert compare(network(2, "k"), network(2, "k")).verdict == "match"
    assert "2" in only_finding(compare(network(3, "k"), network(2, "k"))).fix
    stored = [onnxdiff.capture(Net(network(2, text)), X, tmp_path / text) for text in "kv"]
    assert "output.1.name" in only_finding(onnxdiff.compare(*stored)).message


def test_a_cache_on_one_side_is_a_note_unless_it_holds_something_new():
    def cached(m, x, scale=None):
        h = m.first(x)
        return m.last(h), Held(keys=h * scale if scale else h)

    plain = lambda m, x: (m.last(m.first(x)),)  # noqa: E731
    assert compare(plain, cached).verdict == "match"
    assert "keys" in only_finding(compare(plain, lambda m, x: cached(m, x, 2))).message


def test_a_model_that_returns_only_text_is_judged():
    def network(names, slope=0.1):
        return lambda m, x: [names[k] for k in m.last(F.leaky_relu(m.first(x), slope)).argmax(1).tolist()]

    assert compare(network("abcd"), network("abcd")).verdict == "match"
    assert "output.0" in only_finding(compare(network("abcd"), network("ABCD"))).message
    assert "slope" in only_finding(compare(network("abcd", 0.11), network("abcd"))).message


def test_a_result_that_cannot_be_opened_is_no_match():
    assert compare(*[lambda m, x: (m.first(x), lambda: x)] * 2).verdict == "inconclusive"


def test_what_the_next_call_would_read_is_compared_in_eval_mode():
    def network(share, step):
        def forward(m, x):
            y = m.first(x) + m.memory
            m.memory, m.position = share * m.memory + y.mean(0).detach(), m.position + step
            return y

        return Net(forward, memory=torch.ones(8), position=0)

    assert onnxdiff.compare(network(0.5, 1), network(0.5, 1), X).verdict == "match"
    assert only_finding(onnxdiff.compare(network(0.9, 1), network(0.5, 1), X)).phase == "state"
    assert "position" in only_finding(onnxdiff.compare(network(0.5, 2), network(0.5, 1), X)).message


@pytest.mark.parametrize(
    ("forward", "verdict"),
    [
        (lambda m, x: m.last(m.act(m.first(x))), "match"),
        (lambda m, x: m.last(m.act(m.first(x)) + x), "mismatch"),
        (lambda m, x: m.last(m.act(2 * m.first(x))), "mismatch"),
    ],
    ids=["alone", "after", "before"],
)
def test_ignore_leaves_the_neighbouring_calls_in_sight(forward, verdict):
    b = Net(lambda m, x: m.last(m.act(m.first(x))), act=nn.GELU())
    assert onnxdiff.compare(Net(forward, act=nn.ReLU()), b, X, ignore="act").verdict == verdict


def test_a_call_beside_a_module_that_only_one_side_has_is_not_ignored_with_it():
    a = Net(lambda m, x: m.last(m.act(m.first(x))), act=nn.Hardtanh())
    assert onnxdiff.compare(a, Net(lambda m, x: m.last(m.first(x))), X, ignore="act").verdict == "match"
    assert onnxdiff.compare(a, Net(lambda m, x: m.last(2 * m.first(x))), X, ignore="act").verdict == "inconclusive"


def test_ignoring_everything_is_no_match():
    assert compare(*[lambda m, x: m.first(x)] * 2, ignore="*").verdict == "inconclusive"


def test_a_table_that_the_reference_does_not_save_is_compared_and_not_synced():
    a, b = (Net(lambda m, x: m.first(x)[:, m.index]) for _ in range(2))
    a.register_buffer("index", torch.arange(8))
    b.register_buffer("index", torch.arange(8).flip(0), persistent=False)
    assert "index" in only_finding(onnxdiff.compare(a, b, X, sync_weights=True)).message


@pytest.mark.parametrize(("tied", "verdict"), [(True, "mismatch"), (False, "match")])
def test_a_subgradient_is_a_finding_where_it_reaches_a_parameter(tied, verdict):
    def network(largest):
        first = lambda m, x: x + m.gain if tied else F.relu(m.first(x) - 9)  # noqa: E731
        return lambda m, x: largest(first(m, x))

    report = compare(network(lambda h: h.amax(1)), network(lambda h: h.max(1).values), X.clip(max=0.1), backward=True)
    assert report.verdict == verdict and "tie" in str(report), report


def test_a_number_that_fits_one_input_only_is_no_verified_fix():
    report = compare(lambda m, x: (x.abs() * 1.1).sum(), lambda m, x: (x.abs() ** 1.1).sum())
    assert report.findings and not any(finding.verified for finding in report.findings)
