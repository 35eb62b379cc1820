"""A finding names what really differs, as the user wrote it, and its fix says what to write in the port."""

import paddle
import pytest
import torch
from expectations import IMAGE, compare, function, only_finding
from kits import PADDLE, TORCH, weight

import onnxdiff

MATRIX = weight("matrix", 6, 6)


def either(in_paddle, in_torch):
    return function(lambda kit, x: (in_paddle if kit.is_paddle else in_torch)(x))


def said(finding):
    return f"{finding.message} {finding.fix}"


@pytest.mark.parametrize(
    ("in_paddle", "in_torch", "fix"),
    [
        (
            PADDLE.F.gelu,
            lambda x: x * torch.sigmoid(1.702 * x),
            "`gelu(x)` with what torch computes: `x * sigmoid(x * 1.702)`",
        ),
        (
            paddle.sin,
            lambda x: (x.sin() / 5).tanh() * 5,
            "`tanh(x / 5) * 5`. Here x is the result of sin at test_wording.py",
        ),
        (paddle.sin, lambda x: x.sin().clamp(max=0.5), "`clamp(x, max=0.5)`"),
        (paddle.sin, lambda x: 1 - x.sin(), "`1 - x`"),
        (lambda x: x.sin().mean(1), lambda x: x.sin()[:, 1:].mean(1), "x[:, 1:]"),
        (
            lambda x: paddle.concat([x.sin(), x.cos()], 1),
            lambda x: torch.cat([x.cos(), x.sin()], 1),
            "`concat(x, y, axis=1)` with what torch computes: `cat(y, x, dim=1)`",
        ),
    ],
)
def test_a_fix_writes_out_what_the_reference_computes(in_paddle, in_torch, fix):
    finding = only_finding(compare(either(in_paddle, in_torch)))
    assert fix in finding.fix and "reference" not in finding.fix and not finding.verified


def test_two_faults_of_one_line_are_both_mended():
    def run(kit, x):
        gate, old, new = kit.F.sigmoid(x), x.sin(), x.cos()
        first, second = (gate, 1 - gate)[:: 1 if kit.is_paddle else -1]
        return first * old + second * new

    fix = only_finding(compare(function(run))).fix
    assert "use the result of cos" in fix and "use the result of sin" in fix


def test_the_parts_of_a_split_are_told_apart():
    report = compare(function(lambda kit, x: x.chunk(2, 1)[kit.is_paddle].sin() + x.chunk(2, 1)[0].cos()))
    assert "[1]" in only_finding(report).fix and "[0]" in only_finding(report).fix


def test_a_missing_bias_is_said_beside_another_fault():
    def build(kit):
        layer = kit.linear(MATRIX, None if kit.is_paddle else weight("bias", 6))
        return kit.block(lambda s, x: s.layer(x.sin() if kit.is_paddle else x.sin() * 1.001), layer=layer)

    assert "torch's Linear has a bias" in " ".join(map(said, compare(build).findings))


def test_a_kernel_size_is_blamed_and_not_the_padding_that_follows():
    def build(kit):
        size = 3 if kit.is_paddle else 5
        return kit.conv(weight("kernel", 8, 8, size, size), padding=size // 2)

    finding = only_finding(compare(build, sync_weights=True))
    assert "kernel_size=[3, 3]" in finding.message and "padding" not in finding.message


@pytest.mark.parametrize(
    ("in_paddle", "in_torch", "words"),
    [
        (lambda x: PADDLE.F.softshrink(x, lambd=0.3), TORCH.F.softshrink, "Pass lambd=0.5"),
        (lambda x: paddle.logsumexp(x, 1, keepdim=True), lambda x: torch.logsumexp(x, 1), "keepdim=False"),
        (lambda x: x[0, 0, :, :4] - x[0, 1].mean(1), lambda x: x[0, 0, :, :4] - x[0, 1].mean(1, True), "keepdim=True"),
        (lambda x: x * 3, lambda x: x * 2, "the constant 3 where torch has the constant 2"),
        (
            paddle.compat.nn.AvgPool2D(3, 1, 1, count_include_pad=False),
            torch.nn.AvgPool2d(3, 1, 1),
            "Pass count_include_pad=True",
        ),
    ],
)
def test_arguments_are_named_as_they_were_written(in_paddle, in_torch, words):
    assert words in said(only_finding(compare(either(in_paddle, in_torch))))


def test_a_missing_detach_is_added_to_the_port():
    report = compare(either(lambda x: x + x.sin(), lambda x: x + x.sin().detach()), backward=True)
    assert only_finding(report).fix.startswith("Call detach() in Paddle too, on the result of sin")


def test_a_layer_that_runs_twice_on_a_line_is_named_with_its_call():
    def run(s, x):
        online, target = s.encoder(x), s.encoder(x.sin())
        return online * (target.detach() if isinstance(x, torch.Tensor) else target)

    fix = only_finding(compare(lambda kit: kit.block(run, encoder=kit.linear(MATRIX)), backward=True)).fix
    assert "encoder (Linear)" in fix and "call 2 of the 2" in fix


def test_a_groups_weight_decay_in_momentum_is_not_blamed_where_it_is_equal():
    def groups(model):
        return [{"params": [model.weight], "weight_decay": 0.05}, {"params": [model.bias], "weight_decay": 0.0}]

    optimizers = (
        lambda model: paddle.optimizer.Momentum(0.1, 0.9, groups(model)),
        lambda model: torch.optim.SGD(groups(model), 0.1, 0.9, nesterov=True),
    )
    finding = only_finding(compare(lambda kit: kit.linear(MATRIX, weight("bias", 6)), steps=2, optimizer=optimizers))
    assert finding.verified and "use_nesterov=True" in finding.fix and "decay" not in said(finding)


def exported(run, folder, example=IMAGE, **options):
    model = TORCH.block(lambda s, x: run(s, x))
    torch.onnx.export(model, (torch.tensor(example),), folder / "model.onnx", dynamo=False, **options)
    return model, str(folder / "model.onnx")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("run", "options", "words"),
    [
        (lambda s, x: x.sin() / x.max().item(), {"example": IMAGE * 2}, "tracing froze"),
        (
            lambda s, x: x.sin() if x.abs().max() > 10 else x.cos(),
            {"example": IMAGE * 20},
            "keeps the path of its example",
        ),
        (
            lambda s, x: TORCH.F.interpolate(x, scale_factor=2, mode="bilinear"),
            {"opset_version": 10},
            "opset 11 or later",
        ),
        (lambda s, x: x.sin().index_add(1, torch.tensor([0, 0, 3]), x[:, :3]), {"opset_version": 13}, "no reduction"),
        (
            lambda s, x: TORCH.F.dropout(x.sin(), 0.5, s.training),
            {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False},
            "Call eval() on the model",
        ),
    ],
)
def test_a_wrong_export_is_the_exports_fault(run, options, words, tmp_path):
    report = onnxdiff.compare(*exported(run, tmp_path, **options), IMAGE)
    finding = only_finding(report)
    assert finding.message.startswith("The export") and words in said(finding), report
    assert "as the port" not in str(report)
