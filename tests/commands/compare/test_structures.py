"""Ports that are not the same graph."""

import numpy as np
import paddle
import pytest
import torch
from blocks import BLOCKS, around_one, bias, image, tokens
from expectations import IMAGE, TOKENS, assert_match, compare, function, only_finding
from kits import PADDLE, TORCH, weight

import onnxdiff


def conv(kit, name, **options):
    return kit.conv(weight(name, 8, 8, 3, 3), bias(name), **{"padding": 1, **options})


def norm(kit, name):
    return kit.batch_norm(around_one(name), bias(name), bias(name + "m"), around_one(name + "v"))


def encoder(kit, layers=4, **options):
    if kit.is_paddle:
        return kit.nn.TransformerEncoder(kit.nn.TransformerEncoderLayer(8, 2, 16, **options), layers)
    layer = kit.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)
    model = kit.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    for name, parameter in model.named_parameters():
        parameter.data = torch.tensor(weight(name, *parameter.shape))
    return model


def test_a_fault_inside_a_built_in_encoder_is_reported_in_its_layer():
    a = encoder(PADDLE, 12)
    a.layers[8].activation = paddle.nn.functional.gelu
    finding = only_finding(onnxdiff.compare(a, encoder(TORCH, 12), TOKENS, sync_weights=True))
    assert (finding.a.module, finding.b.module) == ("layers.8", "layers.8")


@pytest.mark.parametrize("paddle_first", [True, False])
@pytest.mark.parametrize("kind", ["encoder", "LSTM", "GRU", "cross attention", "LSTMCell"])
def test_synced_weights_are_saved_and_load_into_a_matching_model(kind, paddle_first, tmp_path):
    def build(kit):
        if kind == "encoder":
            return encoder(kit, 2)
        if kind == "LSTMCell":
            return kit.block(lambda s, x: s.cell(x[:, 0])[0], cell=kit.nn.LSTMCell(8, 8))
        if kind == "cross attention" and kit.is_paddle:
            return kit.block(lambda s, x: s.layer(x, x * 2, x * 3), layer=kit.nn.MultiHeadAttention(8, 2))
        if kind == "cross attention":
            layer = kit.nn.MultiheadAttention(8, 2, batch_first=True)
            return kit.block(lambda s, x: s.layer(x, x * 2, x * 3)[0], layer=layer)
        options = {"direction": "bidirect"} if kit.is_paddle else {"bidirectional": True, "batch_first": True}
        return getattr(kit.nn, kind)(8, 8, 2, **options)

    first, second = (PADDLE, TORCH) if paddle_first else (TORCH, PADDLE)
    b, file = build(second), tmp_path / "weights"
    report = onnxdiff.compare(build(first), b, TOKENS, sync_weights=True, save_weights=file)
    assert_match(report)
    assert not any(report.coverage.unpaired_parameters.values())
    fresh = build(first)
    fresh.set_state_dict(paddle.load(str(file))) if paddle_first else fresh.load_state_dict(torch.load(file))
    assert_match(onnxdiff.compare(fresh, b, TOKENS))


def test_a_parameter_without_a_partner_is_listed():
    def build(kit):
        spare = {"spare": weight("spare", 3)} if kit.is_paddle else {}
        return kit.block(lambda s, x: s.conv(x), conv=conv(kit, "c"), **spare)

    report = compare(build, sync_weights=True)
    assert report.coverage.unpaired_parameters == {"a": ("spare",), "b": ()}


def test_heads_interleaved_in_a_packed_weight_are_synced_to_separate_ones():
    def packed(kit):
        def run(s, x):
            q, k, v = s.qkv(x).reshape(2, 24, 2, 12).transpose(1, 2).chunk(3, -1)
            return kit.attend(q, k, v)

        return kit.block(run, qkv=kit.linear(weight("qkv", 24, 8), bias("qkv", 24)))

    def separate(kit):
        def run(s, x):
            v, k, q = (kit.permute(layer(x).reshape([2, 24, 2, 4]), 0, 2, 1, 3) for layer in (s.v, s.k, s.q))
            return kit.F.softmax(q @ kit.permute(k, 0, 1, 3, 2) / 2, -1) @ v

        return kit.block(run, **{name: kit.nn.Linear(8, 8) for name in "kvq"})

    assert_match(compare(separate, TOKENS, packed, sync_weights=True))


def test_tied_weights_and_a_sliced_position_table():
    def build(kit):
        def run(s, ids):
            positions = s.positions(paddle.arange(5)) if kit.is_paddle else s.positions.weight[:5]
            return kit.ops.tanh(s.words(ids) + positions) @ s.words.weight.T

        return kit.block(run, words=kit.nn.Embedding(8, 8), positions=kit.nn.Embedding(9, 8))

    assert_match(compare(build, np.arange(10).reshape(2, 5) % 8, sync_weights=True))


def test_batch_norm_folded_into_the_convolution():
    w, scale = weight("c", 8, 8, 3, 3), around_one("n") / np.sqrt(around_one("nv") + np.float32(1e-5))
    folded = w * scale[:, None, None, None], (bias("c") - bias("nm")) * scale + bias("n")

    def fused(kit):
        return kit.nn.Sequential(kit.conv(*folded, padding=1), kit.nn.ReLU(), conv(kit, "d"))

    assert_match(compare(fused, other=lambda k: k.nn.Sequential(conv(k, "c"), norm(k, "n"), k.nn.ReLU(), conv(k, "d"))))


def flattening(channels_last, w):
    def build(kit):
        def run(s, x):
            x = kit.permute(x, 0, 2, 3, 1) if channels_last else x
            return s.head(kit.F.relu(x).flatten(1))

        return kit.block(run, head=kit.linear(w))

    return build


def test_flattening_in_another_order_is_right_if_the_weights_follow():
    w = weight("head", 5, 192)
    permuted = w.reshape(5, 8, 4, 6).transpose(0, 2, 3, 1).reshape(5, 192)
    assert_match(compare(flattening(True, permuted), other=flattening(False, w)))


def test_a_layout_that_is_not_undone_is_reported_where_it_came_in():
    w = weight("head", 5, 192)
    finding = only_finding(compare(flattening(True, w), other=flattening(False, w)))
    assert finding.a.op.endswith("transpose")


def test_a_layout_that_reaches_the_output_is_a_finding():
    turned = function(lambda kit, x: kit.ops.tanh(kit.permute(x, 0, 1, 3, 2)))
    finding = only_finding(compare(turned, IMAGE[..., :4], function(lambda kit, x: kit.ops.tanh(x))))
    assert finding.a.op.endswith("transpose")


def test_the_run_goes_on_past_a_difference_in_shape():
    def build(kit):
        first = conv(kit, "c", stride=2 if kit.is_paddle else 1)
        activation = kit.nn.ELU(1.0 if kit.is_paddle else 0.5)
        tail = kit.block(lambda s, x: s.mix(x.reshape([2, 8, -1]).mean(-1)), mix=kit.linear(weight("mix", 8, 8)))
        return kit.nn.Sequential(first, norm(kit, "n"), activation, conv(kit, "d"), tail)

    report = compare(build)
    assert [(finding.a.module, finding.verified) for finding in report.findings] == [("0", True), ("2", True)], report
    assert "shape" in report.findings[0].message


def test_a_missing_layer_among_equal_ones_is_one_finding():
    def build(kit):
        names = "abde" if kit.is_paddle else "abcde"
        return kit.nn.Sequential(*(kit.nn.Sequential(conv(kit, name), kit.nn.Tanh()) for name in names))

    finding = only_finding(compare(build))
    assert finding.a is None
    assert finding.b.module.startswith("2.")


def test_branches_joined_the_other_way_round_are_a_definition():
    def build(kit):
        def run(s, x):
            return s.mix(kit.concat([s.left(x), s.right(x)][:: -1 if kit.is_paddle else 1], 1))

        sides = {name: kit.conv(weight(name, 4, 8, 1, 1), np.zeros(4, "f")) for name in ("left", "right")}
        return kit.block(run, **sides, mix=conv(kit, "mix"))

    assert only_finding(compare(build)).a.op == "paddle.concat"


def test_a_skip_connection_from_the_wrong_tensor():
    def build(kit):
        def run(s, x):
            x = s.first(x)
            y = kit.F.relu(x)
            return s.last(s.second(y) + (y if kit.is_paddle else x))

        return kit.block(run, first=conv(kit, "a"), second=conv(kit, "b"), last=conv(kit, "c"))

    assert "add" in only_finding(compare(build)).a.op


def test_normalising_before_instead_of_after_is_one_finding():
    def build(kit):
        def run(s, x):
            x = s.first(x)
            return s.last(s.mix(s.norm(x)) if kit.is_paddle else s.norm(s.mix(x)))

        layer = kit.load(kit.nn.LayerNorm(8), weight=around_one("n"), bias=bias("n"))
        linears = {name: kit.linear(weight(name, 8, 8), bias(name)) for name in ("first", "mix", "last")}
        return kit.block(run, norm=layer, **linears)

    assert only_finding(compare(build, TOKENS)).a.module in ("norm", "mix")


def test_several_inputs_and_nested_outputs():
    def build(kit):
        def run(s, x, *, gate):
            y = s.conv(x) * gate
            parts = {"sum": y.sum(), "both": [y, kit.F.elu(y, 1.0 if kit.is_paddle else 2.0)]}
            return parts if kit.is_paddle else dict(reversed(parts.items()))

        return kit.block(run, conv=conv(kit, "c"))

    assert "alpha" in only_finding(compare(build, kwargs={"gate": IMAGE[:1]})).message


def test_an_output_that_only_one_side_has():
    build = function(lambda kit, x: (x * 2, x * 3) if kit.is_paddle else (x * 2,))
    assert "output.1" in only_finding(compare(build)).message
    report = compare(build, ignore="output.1")
    assert (report.verdict, report.coverage.ignored) == ("match", 1)


def test_writes_through_views_against_a_concatenation():
    def in_place(kit, x):
        y = x.clone()
        y[:, :4] *= 2
        y[:, 4:].tanh_()
        return y

    joined = function(lambda kit, x: kit.concat([x[:, :4] * 2, kit.ops.tanh(x[:, 4:])], 1))
    assert_match(compare(joined, other=function(in_place)))


def test_a_loop_over_a_cell_against_the_fused_layer():
    def unrolled(kit):
        def run(s, x):
            state, steps = None, []
            for t in range(6):
                output, state = s.cell(x[:, t], state)
                steps.append(output)
            return s.mix(paddle.stack(steps, 1))

        return kit.block(run, cell=kit.nn.GRUCell(8, 8), mix=kit.nn.Linear(8, 3))

    def fused(kit):
        return kit.block(
            lambda s, x: s.mix(s.gru(x)[0]), gru=kit.nn.GRU(8, 8, batch_first=True), mix=kit.nn.Linear(8, 3)
        )

    assert_match(compare(unrolled, TOKENS[:, :6], fused, sync_weights=True, allow="other-shapes"))


def test_different_branches_on_data_are_said():
    def run(kit, x):
        if float(x.max()) > (1 if kit.is_paddle else 100):
            return kit.ops.tanh(x) + 1
        return kit.F.relu(x) + 1

    assert "different branches" in only_finding(compare(function(run))).message


def test_a_number_read_from_a_tensor_carries_only_rounding():
    def build(kit):
        def run(s, x):
            x = s.conv(x) + 100
            return (x - float(x.mean())) / (float(x.std()) + 1e-6)

        return kit.block(run, conv=conv(kit, "c"))

    assert compare(build).verdict == "match"


@pytest.mark.parametrize(("factor", "findings"), [(3, 0), (2, 1)])
def test_numpy_inside_forward_is_replayed(factor, findings):
    def build(kit):
        def run(s, x):
            y = np.arctan((factor if kit.is_paddle else 3) * s.first(x).detach().numpy())
            return s.last(kit.tensor(y))

        return kit.block(run, first=conv(kit, "a"), last=conv(kit, "b"))

    report = compare(build)
    assert (len(report.findings), report.coverage.not_judged) == (findings, 0), report


def test_pair_decides_where_structure_cannot():
    def build(kit):
        def run(s, x):
            return s.one(x) + s.two(x) if kit.is_paddle else s.two(x) + s.one(x)

        def branch(name):
            return kit.nn.Sequential(kit.nn.Linear(8, 8), kit.nn.Tanh() if name == "one" else kit.nn.Sigmoid())

        return kit.block(run, one=branch("one"), two=branch("two"))

    assert_match(compare(build, TOKENS, sync_weights=True, pairs={"one": "one"}))
    with pytest.raises(onnxdiff.OnnxdiffError, match="Did you mean 'one'"):
        compare(build, TOKENS, pairs={"ones": "one"})


def test_what_is_ignored_shows_in_the_coverage():
    def build(kit):
        return kit.nn.Sequential(conv(kit, "a"), kit.nn.Tanh() if kit.is_paddle else kit.nn.ReLU(), conv(kit, "b"))

    report = compare(build, ignore="1")
    assert (report.verdict, report.coverage.ignored, report.coverage.judged) == ("match", 1, 2)


def test_a_faulty_branch_that_is_scaled_down_is_still_found():
    def build(kit):
        def run(s, x):
            y = kit.F.gelu(s.inner(x), **{} if kit.is_paddle else {"approximate": "tanh"})
            return x + 1e-6 * s.outer(y)

        return kit.block(run, inner=conv(kit, "a"), outer=conv(kit, "b"))

    assert "gelu" in only_finding(compare(build)).a.op


def test_a_bias_that_the_softmax_cancels_is_no_finding():
    def build(kit):
        def run(s, x):
            return kit.F.softmax(s.mix(tokens(kit, x)), 1)

        return kit.block(run, mix=kit.linear(weight("w", 8, 8), bias("b") if kit.is_paddle else None))

    assert_match(compare(build))


def test_masks_spelled_differently_do_not_blur_a_fault():
    def build(kit):
        def run(s, x, keep):
            x = s.first(tokens(kit, x))
            scores = x @ kit.permute(x, 0, 2, 1) * (0.25 if kit.is_paddle else 0.5)
            if kit.is_paddle:
                scores = scores + (1 - keep.astype("float32")) * -1e4
            else:
                scores = scores.masked_fill(keep == 0, -torch.inf)
            return image(kit, s.last(kit.F.softmax(scores, -1) @ x))

        return kit.block(run, first=kit.linear(weight("a", 8, 8)), last=kit.linear(weight("b", 8, 8)))

    finding = only_finding(compare(build, (IMAGE, (np.arange(24) < 20).astype("int64"))))
    assert finding.verified
    assert "0.5" in finding.fix


def test_two_models_of_one_framework():
    a, b = (BLOCKS["attention"].build(TORCH, "same", spelling, None) for spelling in (1, 0))
    assert_match(onnxdiff.compare(a, b, IMAGE))


@pytest.mark.parametrize("paddle_adds", [True, False])
def test_a_gain_without_its_one_before_a_residual_is_one_finding(paddle_adds):
    def build(kit):
        def run(s, x):
            gain = 1 + s.gain if kit.is_paddle == paddle_adds else s.gain
            return s.last(x + s.first(x).tanh() * gain)

        layers = {name: kit.linear(weight(name, 8, 8)) for name in ("first", "last")}
        return kit.block(run, gain=bias("gain"), **layers)

    _, wanted = only_finding(compare(build, TOKENS)).fix.split("computes")
    assert ("`x * gain`" if paddle_adds else "`x * (gain + 1)`") in wanted


def test_a_fault_before_two_equal_activations_in_other_spellings_is_one_finding():
    def build(kit):
        def run(s, x):
            if kit.is_paddle:
                x = kit.F.silu(s.first(x).tanh())
                return s.last(x * kit.F.sigmoid(x))
            x = s.first(x).exp().sin()
            return s.last(kit.F.silu(x * kit.F.sigmoid(x)))

        return kit.block(run, **{name: kit.linear(weight(name, 8, 8)) for name in ("first", "last")})

    assert "silu" not in only_finding(onnxdiff.compare(build(TORCH), build(PADDLE), TOKENS)).message
