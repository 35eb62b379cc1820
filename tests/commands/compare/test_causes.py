"""Each cause, with its words and its fix."""

import numpy as np
import paddle
import pytest
import torch
from blocks import BLOCKS, bias
from expectations import IMAGE, TOKENS, assert_match, compare, function, note_texts, only_finding
from kits import PADDLE, TORCH, weight

import onnxdiff

KERNEL = weight("kernel", 8, 8, 3, 3)


def with_kernel(w):
    return lambda kit: kit.nn.Sequential(kit.conv(w, padding=1), kit.nn.Tanh())


def changed_element():
    w = KERNEL.copy()
    w[3, 2, 1, 1] += 0.004
    return w


@pytest.mark.parametrize(
    ("w", "words"),
    [
        (KERNEL.swapaxes(0, 1), "transposed in axes (0, 1)"),
        (KERNEL[..., ::-1, ::-1], "flipped along axes [2, 3]"),
        (np.roll(KERNEL, 4, 0), "split in the wrong order"),
        (KERNEL.astype("float16").astype("float32"), "rounded through float16"),
        (changed_element(), "[3, 2, 1, 1], by 0.004"),
        (KERNEL * 2, "times 2"),
    ],
)
def test_a_weights_finding_says_what_happened(w, words):
    assert words in only_finding(compare(with_kernel(w), other=with_kernel(KERNEL)), "weights").message


def test_weights_that_differ_by_rounding_are_not_said_to_be_scaled():
    def scaled(w):
        return lambda kit: kit.block(lambda m, x: x * (m.w - 1), w=w)

    w = 1 + weight("near one", TOKENS.shape[-1], scale=1e-3)
    finding = only_finding(compare(scaled(w * np.float32(1 + 7e-7)), TOKENS, scaled(w)), "weights")
    assert "only in the last digits" in finding.message and "Undo" not in finding.fix


def layers(*names):
    return lambda kit: kit.nn.Sequential(*(kit.linear(weight(name, 8, 8)) for name in names))


def test_a_layer_that_was_never_loaded():
    finding = only_finding(compare(layers("a", "x", "c"), TOKENS, layers("a", "b", "c")), "weights")
    assert (finding.a.module, "never loaded" in finding.message) == ("1", True)


def test_two_swapped_weights_are_two_findings():
    report = compare(layers("a", "c", "b", "d"), TOKENS, layers("a", "b", "c", "d"))
    assert [(f.cause, f.a.module, "swapped" in f.message) for f in report.findings] == [
        ("weights", "1", True),
        ("weights", "2", True),
    ]


def test_a_packed_weight_split_in_the_wrong_order():
    def separate(kit):
        model = BLOCKS["attention"].build(kit, "attention", 2, None)
        model.q, model.k = model.k, model.q
        return model

    report = compare(separate, other=lambda kit: BLOCKS["attention"].build(kit, "attention", 1, None))
    assert {(finding.cause, finding.a.module) for finding in report.findings} == {("weights", "q"), ("weights", "k")}
    assert "split in the wrong order" in report.findings[0].message


def test_independent_models_give_one_finding_that_names_the_flag():
    finding = only_finding(compare(layers("a", "b", "c"), TOKENS, layers("x", "y", "z")), "weights")
    assert "--sync-weights" in finding.fix


def test_a_fix_is_verified_by_a_replay():
    finding = only_finding(compare(function(lambda kit, x: kit.F.avg_pool2d(x, 3, 1, 1))))
    assert finding.verified
    assert "exclusive=False" in finding.fix
    assert finding.a.file.endswith("test_causes.py")


def test_a_fix_that_does_not_remove_the_difference_is_not_verified():
    def run(kit, x):
        return kit.F.avg_pool2d(x, 3, 1, 1, **{} if kit.is_paddle else {"divisor_override": 5, "ceil_mode": True})

    finding = only_finding(compare(function(run)))
    assert not (finding.verified and finding.fix.startswith("Pass exclusive"))


def test_an_inverted_mask_is_named():
    def build(kit):
        def run(s, x):
            mask = kit.tensor(np.triu(np.ones((24, 24), bool), 1))
            return s.layer(x, attn_mask=mask) if kit.is_paddle else s.layer(x, x, x, attn_mask=mask)[0]

        layer = kit.nn.MultiHeadAttention(8, 2) if kit.is_paddle else kit.nn.MultiheadAttention(8, 2, batch_first=True)
        return kit.block(run, layer=layer)

    finding = only_finding(compare(build, TOKENS, sync_weights=True))
    assert finding.verified
    assert "~mask" in finding.fix


def test_a_kernel_fault_has_its_side():
    finding = only_finding(compare(function(lambda kit, x: kit.F.log_softmax(x * 60, 1))), "kernel")
    assert finding.side == "a"


def test_a_kernel_fault_that_both_sides_share_is_a_note():
    model = paddle.nn.LogSoftmax(1)
    report = onnxdiff.compare(model, paddle.nn.LogSoftmax(1), IMAGE * 60)
    assert_match(report)
    assert {note.cause for note in report.notes} == {"kernel"}


@pytest.mark.parametrize(("torch_form", "verdict"), [("tanh", "match"), ("none", "mismatch")])
def test_a_wrong_export_neither_alarms_nor_hides(torch_form, verdict):
    report = compare(function(lambda kit, x: kit.F.gelu(x, approximate=True if kit.is_paddle else torch_form)))
    assert report.verdict == verdict
    assert "exporter" in {note.cause for note in report.notes}


def test_magnified_rounding_is_a_note_that_names_the_amplifier():
    def build(kit):
        return kit.block(lambda s, x: kit.ops.sin(kit.ops.floor(s.conv(x) * 2e6)), conv=kit.conv(KERNEL, bias("b")))

    report = compare(build)
    assert_match(report)
    assert any(note.cause == "rounding" and note.a and "sin" in note.a.op for note in report.notes), report


def test_nan_against_a_number_never_agrees():
    def run(kit, x):
        return kit.ops.tanh(kit.ops.sqrt(x if kit.is_paddle else x.abs()))

    report = compare(function(run))
    only_finding(report)
    assert "sqrt first makes the NaN" in note_texts(report)


def test_a_fault_behind_nan_on_both_sides_is_still_found():
    def build(kit):
        def run(s, x):
            return kit.F.elu(s.conv(kit.ops.log(x)), 1.0 if kit.is_paddle else 0.5)

        return kit.block(run, conv=kit.conv(KERNEL))

    assert "alpha" in only_finding(compare(build)).message


def test_an_overflow_on_one_side_is_a_finding():
    def run(kit, x):
        return kit.ops.log(1 + kit.ops.exp(x * 50)) if kit.is_paddle else kit.F.softplus(x * 50)

    report = compare(function(run))
    assert "Inf" in note_texts(report)
    only_finding(report)


def test_without_trials_definitions_that_this_input_does_not_tell_apart_are_a_note():
    report = compare(function(lambda kit, x: kit.F.relu(x) if kit.is_paddle else kit.F.relu6(x)), trials=False)
    assert_match(report)
    assert "relu6" in note_texts(report)


def test_an_input_that_exercises_little_is_pointed_out():
    assert "exercises little" in note_texts(compare(with_kernel(KERNEL), np.zeros_like(IMAGE)))
    assert "only zeros" in note_texts(compare(function(lambda kit, x: kit.F.relu(x - 10) + x)))


def test_what_cannot_be_judged_and_differs_is_inconclusive():
    class Once(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            if x.data_ptr() not in seen:
                raise RuntimeError("this operator cannot be replayed")
            return x * factor

    def build(factor):
        def run(s, x):
            seen.clear()
            seen.add(x.data_ptr())
            try:
                return Once.apply(x, factor)
            finally:
                seen.clear()

        return TORCH.block(run)

    seen = set()
    reports = [onnxdiff.compare(build(2), build(factor), IMAGE) for factor in (2, 3)]
    assert [(report.verdict, report.coverage.not_judged) for report in reports] == [("match", 1), ("inconclusive", 1)]


def test_a_ceil_mode_that_this_size_hides_is_a_note():
    report = compare(function(lambda kit, x: kit.F.max_pool2d(x, 2, ceil_mode=not kit.is_paddle)))
    assert_match(report)
    assert "ceil_mode" in note_texts(report)


class Tf32Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        x, w = ((t.contiguous().view(torch.int32) + 0x1000 & -0x2000).view(torch.float32) for t in (x, w))
        return torch.nn.functional.conv2d(x, w, padding=1)


def test_tf32_inside_a_custom_operator_is_a_precision_finding():
    def emulating(kit):
        return kit.block(lambda s, x: torch.tanh(Tf32Convolution.apply(x, s.w)), w=KERNEL)

    finding = only_finding(compare(with_kernel(KERNEL), other=emulating), "precision")
    assert (finding.side, "TF32" in finding.message, "cudnn" in finding.fix) == ("b", True, True)


@pytest.mark.parametrize(("draw", "verdict"), [("randn", "match"), ("rand", "mismatch")])
def test_few_draws_are_told_apart_by_their_distribution(draw, verdict):
    for kit in (PADDLE, TORCH):
        (kit.ops.seed if kit.is_paddle else kit.ops.manual_seed)(0)
    noisy = function(lambda k, x: x + getattr(k.ops, "randn" if k.is_paddle else draw)([2, 8, 4, 6]))
    assert compare(noisy).verdict == verdict
