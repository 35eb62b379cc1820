"""The parts of a language model, in the spellings of the two ecosystems, and with the faults that ports have."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest
import torch
from expectations import TOKENS, assert_match, note_texts, only_finding
from kits import PADDLE, TORCH, PaddleBlock, TorchBlock, weight

import onnxdiff

LENGTH, HEADS, WIDTH = 6, 4, 8
X = weight("hidden", 2, LENGTH, HEADS * WIDTH, scale=1)
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
BEYOND_WINDOW = ~CAUSAL.triu(-2)


def halves(x, cos, sin):
    return x * torch.cat([cos, cos], -1) + torch.cat([-x[..., 4:], x[..., :4]], -1) * torch.cat([sin, sin], -1)


def interleaved(x, cos, sin):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + turned * sin.repeat_interleave(2, -1)


def fused(q, k, v, mask):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)


def written_out(scale=WIDTH**-0.5, hide=lambda mask: ~mask, lowest=-1e9):
    return lambda q, k, v, mask: (q @ k.mT * scale).masked_fill(hide(mask), lowest).softmax(-1) @ v


def attention(attend=fused, repeat=lambda x: x.repeat_interleave(2, 1), rotate=halves, base=1e4):
    def run(s, x, mask=None):
        q, k, v = (layer(x).unflatten(-1, (-1, WIDTH)).transpose(1, 2) for layer in (s.q, s.k, s.v))
        q, k = (rotate(each, s.cos_cached[:LENGTH], s.sin_cached[:LENGTH]) for each in (q, k))
        seen = CAUSAL if mask is None else CAUSAL & (mask[:, None, None] > 0)
        return s.o(attend(q, repeat(k), repeat(v), seen).transpose(1, 2).flatten(2))

    angles = torch.arange(16)[:, None] * base ** -(torch.arange(0, WIDTH, 2) / WIDTH)
    layers = {name: TORCH.linear(weight(name, 16 if name in "kv" else 32, 32)) for name in "qkvo"}
    return TORCH.block(run, cos_cached=angles.cos(), sin_cached=angles.sin(), **layers)


def test_written_out_attention_matches_the_fused_call():
    assert_match(onnxdiff.compare(attention(written_out()), attention(), X))


@pytest.mark.parametrize(
    ("fault", "says", "operation"),
    [
        ({"attend": written_out(scale=1 / WIDTH)}, "0.35", "mul"),
        ({"attend": written_out(hide=lambda mask: ~mask.triu(-2))}, "calls triu", "triu"),
        ({"attend": written_out(hide=lambda mask: BEYOND_WINDOW)}, "masks differ", "masked_fill"),
        ({"attend": written_out(), "repeat": lambda x: x.tile(1, 2, 1, 1)}, "0, 1, 0", "tile"),
        ({"rotate": interleaved}, "interleaved", "getitem"),
        ({"base": 500}, "500 against 10000", "getitem"),
    ],
    ids=["scale", "window", "stored window", "tiled heads", "interleaved rotary", "rotary base"],
)
def test_a_fault_in_attention_is_put_at_its_call(fault, says, operation):
    report = onnxdiff.compare(attention(**fault), attention(), X)
    assert report.findings, report
    for finding in report.findings:
        assert says in f"{finding.message} {finding.fix}" and operation in finding.a.op, report


def test_keys_and_values_are_a_cache_where_the_scores_come_from_baddbmm():
    def caching(arranged):
        def run(s, x):
            q, k, v = (layer(x) for layer in (s.q, s.k, s.v))
            scores = torch.zeros(2, 1, LENGTH).baddbmm(q, k.transpose(1, 2), alpha=0.2)
            return scores.softmax(-1) @ v, arranged(k), arranged(v)

        return TORCH.block(run, **{name: TORCH.linear(weight(name, 16, 32)) for name in "qkv"})

    assert onnxdiff.compare(caching(lambda x: x.transpose(1, 2)), caching(lambda x: x), X).verdict == "match"


def test_a_difference_in_padding_alone_names_the_flag_and_is_left_out_by_it():
    inputs = {"x": X, "mask": np.array([[0, 0, 1, 1, 1, 1], [1] * LENGTH])}
    a, b = attention(written_out()), attention()
    assert "--where mask" in only_finding(onnxdiff.compare(a, b, inputs)).message
    report = onnxdiff.compare(a, b, inputs, where="mask")
    assert report.verdict == "match" and "only where the input mask is 0" in note_texts(report), report
    assert report.output_gaps[0].largest < 1e-5

    def pooled(model, x, mask):
        return model(x, mask).mean(1)

    assert onnxdiff.compare(a, b, inputs, where="mask", call_model=(pooled, pooled)).verdict == "mismatch"
    assert onnxdiff.compare(attention(written_out(scale=1)), b, inputs, where="mask").verdict == "mismatch"
    for name, says in {"padding": "names no input", "x": "is no mask"}.items():
        with pytest.raises(onnxdiff.OnnxdiffError, match=says):
            onnxdiff.compare(a, b, inputs, where=name)


EXPERTS = 6
FEW_TOKENS = TOKENS[0, :2]


def listed_experts(normalise=True):
    def run(s, x):
        shares, chosen = paddle.topk(PADDLE.F.softmax(s.router(x)), 2)
        shares = shares / shares.sum(-1, keepdim=True) if normalise else shares
        result = paddle.zeros_like(x)
        for number, expert in enumerate(s.experts):
            rows, slots = paddle.nonzero(chosen == number).T
            if len(rows):
                result = paddle.index_add(result, rows, 0, expert(x[rows]) * shares[rows, slots].unsqueeze(-1))
        return s.out(x + result)

    def expert():
        parts = {"up": paddle.nn.Linear(8, 12, bias_attr=False), "down": paddle.nn.Linear(12, 8, bias_attr=False)}
        return PADDLE.block(lambda s, x: s.down(PADDLE.F.silu(s.up(x))), **parts)

    experts = paddle.nn.LayerList([expert() for _ in range(EXPERTS)])
    return PADDLE.block(run, router=paddle.nn.Linear(8, EXPERTS), experts=experts, out=paddle.nn.Linear(8, 8))


def sliced(s, x, shares, chosen):
    result = torch.zeros_like(x)
    for number in chosen.unique().tolist():
        rows, slots = torch.where(chosen == number)
        hidden = TORCH.F.silu(TORCH.F.linear(x[rows], s.up[number]))
        result = result.index_add(0, rows, TORCH.F.linear(hidden, s.down[number]) * shares[rows, slots, None])
    return result


def grouped(s, x, shares, chosen):
    order = chosen.flatten().argsort(stable=True)
    ends = torch.bincount(chosen.flatten(), minlength=EXPERTS).cumsum(0).int()
    hidden = TORCH.F.silu(TORCH.F.grouped_mm(x[order // 2], s.up.mT, offs=ends))
    results = TORCH.F.grouped_mm(hidden, s.down.mT, offs=ends)[order.argsort()]
    return (results.view(-1, 2, 8) * shares[..., None]).sum(1)


def stacked_experts(dispatch):
    def run(s, x):
        shares, chosen = s.router(x).softmax(-1).topk(2)
        return s.out(x + dispatch(s, x, shares / shares.sum(-1, keepdim=True), chosen))

    stacks = {"up": weight("up", EXPERTS, 12, 8, scale=0.4), "down": weight("down", EXPERTS, 8, 12, scale=0.4)}
    router, out = (TORCH.linear(weight(name, n, 8), weight(name, n)) for name, n in (("router", EXPERTS), ("out", 8)))
    return TORCH.block(run, router=router, out=out, **stacks)


@pytest.mark.parametrize("dispatch", [sliced, grouped])
def test_listed_experts_match_stacked_ones_and_those_without_a_token_are_synced_too(dispatch):
    a, b = listed_experts(), stacked_experts(dispatch)
    assert_match(onnxdiff.compare(a, b, FEW_TOKENS, sync_weights=True))
    many = TOKENS.reshape(-1, 8)
    np.testing.assert_allclose(a(paddle.to_tensor(many)).numpy(), b(torch.tensor(many)).detach(), atol=1e-5)


def test_a_router_that_does_not_normalise_is_one_finding():
    report = onnxdiff.compare(listed_experts(normalise=False), stacked_experts(grouped), FEW_TOKENS, sync_weights=True)
    assert "div" in only_finding(report).message


def test_a_head_that_is_tied_on_one_side_is_said_to_be():
    def model(tied):
        embedding, head = TORCH.load(torch.nn.Embedding(20, 8), weight=weight("table", 20, 8)), weight("head", 20, 8)
        built = TORCH.block(
            lambda s, ids: s.head(s.embedding(ids).tanh()), embedding=embedding, head=TORCH.linear(head)
        )
        built.head.weight = embedding.weight if tied else built.head.weight
        return built

    finding = only_finding(onnxdiff.compare(model(True), model(False), np.arange(6)[None], sync_weights=True))
    assert "ties these weights" in finding.message and finding.a.module == "head"


def test_outputs_pair_by_what_they_are_in_any_container():
    def model(pack):
        layers = {name: TORCH.linear(weight(name, 8, 8)) for name in ("first", "second")}
        return TORCH.block(lambda s, x: pack(hidden := s.first(x), s.second(hidden), hidden[:, -1].exp()), **layers)

    in_tuples = model(lambda hidden, logits, last: (logits, (hidden, last)))
    in_objects = model(lambda hidden, logits, last: {"cache": SimpleNamespace(a=last, b=hidden), "logits": logits})
    assert_match(onnxdiff.compare(in_tuples, in_objects, TOKENS))


def test_a_cache_that_one_side_returns_is_a_note_with_its_window_and_its_counter():
    def model(pack):
        return TORCH.block(lambda s, x: pack(hidden := x.tanh(), hidden.exp()))

    def cached(kept):
        return model(lambda x, y: {"logits": y, "cache": SimpleNamespace(keys=kept(x), seen=torch.tensor(24))})

    bare = model(lambda x, y: y)
    report = onnxdiff.compare(bare, cached(lambda x: x[:, -4:]), TOKENS)
    assert report.verdict == "match" and "returns the object" in note_texts(report), report
    assert "returns" in only_finding(onnxdiff.compare(bare, cached(torch.exp), TOKENS)).message
    with_more = onnxdiff.compare(model(lambda x, y: (y, torch.ones(3))), cached(lambda x: x), TOKENS)
    assert "Only side a returns output.1" in only_finding(with_more).message


def test_masked_scores_are_not_taken_for_the_mask():
    def model(shape):
        def run(s, x):
            mask = torch.where(torch.eye(LENGTH, dtype=bool).expand(shape), 0, torch.finfo().min)
            return (x @ x.mT + mask).softmax(-1)

        return TORCH.block(run)

    assert_match(onnxdiff.compare(model((2, LENGTH, LENGTH)), model((LENGTH, LENGTH)), X, trials=False))


def test_an_inverted_padding_mask_is_not_put_down_to_fully_masked_rows():
    def model(attend):
        return TORCH.block(lambda s, x, mask: attend(x[:, None], mask[:, None, None]))

    a = model(lambda x, mask: (x @ x.mT * 32**-0.5 + mask * -1e4).softmax(-1) @ x)
    inputs = X / 4, np.array([[1] * LENGTH, [1, 1, 1, 1, 0, 0]])
    report = onnxdiff.compare(a, model(lambda x, mask: fused(x, x, x, mask > 0)), inputs)
    assert "masks differ" in only_finding(report).message


def test_a_table_that_no_checkpoint_holds_is_judged_as_its_constructor_fills_it():
    def model(base):
        built = TORCH.block(lambda s, x: x * (torch.arange(2.0)[:, None, None] * s.inv_freq).cos())
        built.register_buffer("inv_freq", base ** -(torch.arange(8) / 8), persistent=False)
        return built

    rounded, b = model(1e4), model(1e4)
    rounded.inv_freq.copy_(b.inv_freq.nextafter(torch.tensor(2.0)))
    assert_match(onnxdiff.compare(rounded, b, TOKENS, sync_weights=True))
    finding = only_finding(onnxdiff.compare(model(500), b, TOKENS, sync_weights=True), "weights")
    assert "constructors fill" in finding.message and "500 against 10000" in finding.message


def test_an_einsums_weight_with_an_axis_for_the_heads_is_synced_with_a_square_matrix():
    a = TORCH.block(lambda s, x: (x @ s.q).unflatten(-1, (2, 4)), q=weight("flat", 8, 8))
    b = TORCH.block(lambda s, x: torch.einsum("bth,hnd->btnd", x, s.q), q=weight("heads", 8, 2, 4))
    assert_match(onnxdiff.compare(a, b, TOKENS, sync_weights=True))
    a = TORCH.block(lambda s, x: torch.einsum("bth,fh->btf", x, s.q).unflatten(-1, (2, 4)), q=weight("flat", 8, 8))
    assert_match(onnxdiff.compare(a, b, TOKENS, sync_weights=True))


def floored(keep=0.7, scale=0.7, shape=(64, 1)):
    return TORCH.block(lambda s, x: x + x.tanh() / scale * (keep + torch.rand(shape)).floor())


@pytest.mark.parametrize(
    ("fault", "says"),
    [({}, None), ({"keep": 0.3}, "other rates"), ({"scale": 0.9}, "same random mask"), ({"shape": (64, 8)}, "shape")],
)
def test_stochastic_depth_is_judged_in_any_spelling(fault, says):
    b = TORCH.block(lambda s, x: x + x.tanh() * x.new_empty(64, 1).bernoulli_(0.7).div_(0.7))
    report = onnxdiff.compare(floored(**fault), b, weight("rows", 64, 8, scale=1), train=True)
    assert says in only_finding(report).message if says else report.verdict == "match", report


def test_a_test_for_an_empty_cache_is_not_taken_for_the_other_sides_test_for_the_end():
    def in_paddle(s, x):
        y = paddle.matmul(x, s.w)
        return None if y.numel() == 0 else y

    def in_torch(s, x):
        y = x @ s.w
        assert (y > 1e6).long().max() == 0
        return y

    parts = {"w": weight("w", 4, 4)}
    a, b = PaddleBlock(in_paddle, parts), TorchBlock(in_torch, parts)
    assert_match(onnxdiff.compare(a, b, weight("x", 2, 4)))
