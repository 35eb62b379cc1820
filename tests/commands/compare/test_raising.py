"""A port that raises where the reference runs is compared up to there."""

import numpy as np
import paddle
import pytest
import torch
from expectations import TOKENS, compare, only_finding
from kits import PADDLE, TORCH, weight

import onnxdiff
from onnxdiff.report.junit import to_junit
from onnxdiff.report.markdown import to_markdown
from onnxdiff.report.page import render
from onnxdiff.report.reading import from_json

LABELS = np.arange(2) % 8


def line_of(function, offset=0):
    return function.__code__.co_firstlineno + offset


def two_layers(middle, last=(8, 8)):
    """Only torch's side has the seeded weights, so nothing agrees without a sync."""

    def build(kit):
        layers = {"first": kit.nn.Linear(8, 8), "last": kit.nn.Linear(*last)}
        if not kit.is_paddle:
            layers = {
                "first": kit.linear(weight("1", 8, 8), weight("b", 8)),
                "last": kit.linear(weight("2", 8, 8), weight("c", 8)),
            }
        return kit.block(lambda m, x: m.last(middle(kit, m.first(x))), **layers)

    return build


def raised(port, reference, inputs=TOKENS, **options):
    report = compare(port, inputs, reference, **{"sync_weights": True, **options})
    assert report.verdict == "mismatch" and report.coverage.raised, str(report)
    assert "up to where side a raises" in str(report)
    return report


def test_an_error_is_the_effect_of_an_earlier_difference():
    def middle(kit, x):
        x = x.max(1, keepdim=True)[0]
        x = kit.F.relu(x)
        return x.reshape([2, 8])

    finding = only_finding(raised(two_layers(middle), two_layers(middle)))
    assert finding.a.line == line_of(middle, 1)
    assert f"reshape at test_raising.py:{line_of(middle, 3)} raises ValueError" in finding.message


def test_a_wrong_permutation_is_found_at_its_line():
    def port(kit, x):
        y = kit.permute(x, 1, 2, 0)
        return x @ y @ x

    def reference(kit, x):
        y = kit.permute(x, 0, 2, 1)
        return x @ y @ x

    finding = only_finding(raised(two_layers(port), two_layers(reference)))
    assert finding.a.op.endswith("transpose") and "As an effect" in finding.message


def test_a_wrong_argument_is_tried_with_the_references():
    def port(kit, x):
        return paddle.concat([x, x[:, :3].tanh()], axis=2)

    def reference(kit, x):
        return torch.cat([x, x[:, :3].tanh()], dim=1)

    finding = only_finding(raised(two_layers(port), two_layers(reference)))
    assert (finding.a.line, finding.b.line) == (line_of(port, 1), line_of(reference, 1))
    assert finding.fix == "The call runs with axis=1." and finding.edits[0].new == {"axis": 1}


@pytest.mark.parametrize(
    ("port", "error"),
    [
        (lambda kit, x: kit.F.softmax(x, along=1), "TypeError"),
        (lambda kit, x: x.no_such_softmax(1), "AttributeError"),
        (lambda kit, x: kit.F.softmax(x, x.shape[3]), "IndexError"),
    ],
)
def test_an_error_of_python_shows_what_the_reference_does_there(port, error):
    finding = only_finding(raised(two_layers(port), two_layers(lambda kit, x: kit.F.softmax(x, 1))))
    assert error in finding.message and "x: float32 [2, 24, 8]" in finding.message
    assert finding.a.line == line_of(port) and finding.b.op.endswith("softmax")


def test_a_layer_of_the_wrong_size_shows_both_sides_operands():
    def middle(kit, x):
        return x.tanh()

    finding = only_finding(raised(two_layers(middle, last=(6, 8)), two_layers(middle)))
    assert (finding.a.module, finding.b.module) == ("last", "last")
    assert "weight: float32 [6, 8]" in finding.message and "weight: float32 [8, 8]" in finding.message


def test_a_fault_that_does_not_lead_to_the_error_is_a_finding_of_its_own():
    def port(kit, x):
        return kit.F.leaky_relu(x, 0.3).missing()

    report = raised(two_layers(port), two_layers(lambda kit, x: kit.F.leaky_relu(x, 0.1).tanh()))
    first, second = report.findings
    assert "negative_slope=0.3" in first.message and "AttributeError" in second.message


def test_the_first_steps_of_another_spelling_are_no_finding():
    def port(kit, x):
        return (x * 0.5).missing()

    only_finding(raised(two_layers(port), two_layers(lambda kit, x: (x * 0.25).tanh() * x)))


def test_a_mask_that_is_not_applied_yet_is_no_finding():
    def port(kit, x):
        return x.missing(paddle.ones([2, 24]))

    only_finding(raised(two_layers(port), two_layers(lambda kit, x: x * torch.ones(8))))


def test_a_dropped_result_that_leads_to_the_error():
    def port(kit, x):
        y = x.sum(1)
        y.unsqueeze(1)
        return paddle.concat([y, x], 1)

    def reference(kit, x):
        y = x.sum(1)
        y.unsqueeze_(1)
        return torch.cat([y, x], 1)

    finding = only_finding(raised(two_layers(port), two_layers(reference)))
    assert "drops the result of unsqueeze" in finding.message and "As an effect" in finding.message


def test_one_tensor_that_is_unpacked_as_two():
    def middle(kit, x):
        values, _ = x[0].max(1)
        return values[:8]

    finding = only_finding(raised(two_layers(middle), two_layers(middle)))
    assert "max gives 2 tensors" in finding.message and finding.b.line == line_of(middle, 1)


def test_equal_values_in_another_shape_are_traced_to_the_call_that_gave_it():
    def port(kit, x):
        x = x.flatten(1)
        return x.tanh()

    finding = only_finding(raised(two_layers(port), two_layers(lambda kit, x: x.flatten(0, 1).tanh())))
    assert "flatten gives [2, 192]" in finding.message and finding.a.line == line_of(port, 1)


def test_a_dtype_that_the_call_refuses():
    def build(dtype):
        def run(kit):
            return kit.block(
                lambda m, x: m.table((x.abs() * 2).astype(dtype) if kit.is_paddle else (x.abs() * 2).long()),
                table=kit.nn.Embedding(16, 4),
            )

        return run

    report = raised(build("float32"), build("int64"))
    assert "raises" in only_finding(report).message


def test_the_very_first_call():
    def build(channels):
        return lambda kit: kit.nn.Sequential(kit.linear(weight("w", 8, channels)), kit.nn.Tanh())

    finding = only_finding(raised(build(5), build(8)))
    assert (finding.a.module, finding.b.module) == ("0", "0")


def test_a_loss():
    model = two_layers(lambda kit, x: x.mean(1))
    losses = (
        lambda output, label: paddle.nn.functional.cross_entropy(output, label[:1]),
        lambda output, label: torch.nn.functional.cross_entropy(output, label),
    )
    report = raised(model, model, loss=losses, label=LABELS, backward=True)
    assert "cross_entropy" in only_finding(report).message


def attention_stack(broken=None, order="qkv"):
    def build(kit):
        def attend(m, x):
            parts = {name: getattr(m, name)(x) for name in (order if kit.is_paddle else "qkv")}
            keys = parts["k"] if m.broken else kit.permute(parts["k"], 0, 2, 1)
            return x + m.o(kit.F.softmax(parts["q"] @ keys, -1) @ parts["v"])

        blocks = [kit.block(attend, **{name: kit.nn.Linear(8, 8) for name in "qkvo"}) for _ in range(4)]
        for number, block in enumerate(blocks):
            block.broken = number == broken
        return kit.nn.Sequential(*blocks)

    return build


@pytest.mark.parametrize("order", ["qkv", "vkq"])
def test_a_nested_layer_gets_the_weights_of_its_own_block(order):
    paddle.seed(0), torch.manual_seed(0)
    report = raised(attention_stack(2, order), attention_stack())
    finding = only_finding(report)
    assert finding.a.module == "2" and "As an effect" in finding.message
    assert not any(report.coverage.unpaired_parameters.values())


def test_no_waiver_makes_it_a_match_and_nothing_is_saved(tmp_path):
    port, reference = two_layers(lambda kit, x: x.missing()), two_layers(lambda kit, x: x)
    for waiver in ({"allow": ["definition"]}, {"ignore": ["last"]}, {"only": ["first"]}):
        report = compare(port, TOKENS, reference, sync_weights=True, **waiver)
        assert report.verdict != "match", str(report)
    report = raised(port, reference, save_weights=tmp_path / "w.pdparams")
    assert "was not written" in str(report) and not list(tmp_path.iterdir())


def test_weights_that_were_never_copied_are_one_finding():
    report = raised(attention_stack(2), attention_stack(), sync_weights=False)
    assert [finding.cause for finding in report.findings] == ["weights", "definition"]


class OneInput(paddle.nn.Layer):
    def forward(self, x):
        return x + 1


def test_what_is_no_fault_of_the_port_stays_an_error():
    def fails(kit, x):
        return x.missing()

    def imports(kit, x):
        import a_package_that_is_missing  # noqa: F401

    sound = two_layers(lambda kit, x: x)
    for port, reference, side in [
        (sound, two_layers(fails), "b"),
        (two_layers(fails),) * 2 + ("b",),
        (two_layers(imports), sound, "a"),
    ]:
        with pytest.raises(onnxdiff.OnnxdiffError, match=f"side {side} .* fails on its input"):
            compare(port, TOKENS, reference)
    with pytest.raises(onnxdiff.OnnxdiffError, match="Check that the inputs"):
        onnxdiff.compare(OneInput(), TORCH.block(lambda m, x, y: x + y), (TOKENS, TOKENS))


def test_torch_as_the_port():
    def port(kit, x):
        return x.sum(1).view(2, 24, 8)

    report = onnxdiff.compare(
        two_layers(port)(TORCH),
        two_layers(lambda kit, x: x.cumsum(1).reshape([2, 24, 8]))(PADDLE),
        TOKENS,
        sync_weights=True,
    )
    assert "As an effect" in only_finding(report).message


PORT = """import paddle
class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = paddle.nn.Linear(8, 8)
    def forward(self, x):
        x = self.first(x).max(1, keepdim=True)[0]
        return x.reshape([2, 8])
"""


def test_in_workers_with_every_view_and_a_patch(tmp_path):
    (port := tmp_path / "port.py").write_text(PORT)
    (reference := tmp_path / "reference.py").write_text(PORT.replace("paddle", "torch").replace("Layer", "Module"))
    outputs = {"patch": tmp_path / "fix.diff", "reproducers": tmp_path / "scripts"}
    report = onnxdiff.compare(str(port), str(reference), TOKENS, sync_weights=True, **outputs)
    assert (only_finding(report).a.line, report.patch.verdict) == (7, "match")
    assert from_json(report.to_json()).coverage.raised
    assert all("ValueError" in view(report) for view in (str, render, to_markdown, to_junit))


def test_against_a_capture(tmp_path):
    stored = onnxdiff.capture(two_layers(lambda kit, x: x.tanh())(TORCH), TOKENS, tmp_path / "stored")
    report = onnxdiff.compare(two_layers(lambda kit, x: x.tanh().missing())(PADDLE), stored, sync_weights=True)
    assert only_finding(report).b.module == "last"
