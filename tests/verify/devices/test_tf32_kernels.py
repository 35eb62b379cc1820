"""torch's CPU kernels, made to behave as cuDNN's do, and the switches that the messages name."""

import os
import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch_models import Block, draw, seeded

import onnxdiff
from onnxdiff.core.registry import framework_named, load_converter

IMAGES, ROWS = draw(2, 8, 8, 8), draw(6, 2, 16)


def rounded(x):
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def truncated(x):
    return (x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)


@pytest.fixture
def kernel():
    """Passes the arguments of an ATen operator through a function."""

    def replace(name, change):
        plain = torch.library.get_kernel(f"aten::{name}", "CPU")
        library.impl(name, lambda keys, *given: plain.call_boxed(keys, *change(*given)), "CPU", with_keyset=True)

    with torch.library._scoped_library("aten", "IMPL") as library:
        yield replace


def first(count, narrow):
    return lambda *given: [narrow(x) if at < count and x.dtype == torch.float32 else x for at, x in enumerate(given)]


def conv():
    return seeded(lambda: nn.Conv2d(8, 8, 3))


def lstm(**options):
    return seeded(lambda: Block(lambda s, x: s.layer(x)[0], layer=nn.LSTM(16, 16, **options)))


def causes(report):
    return [(finding.cause, finding.phase) for finding in report.findings]


@pytest.mark.parametrize(("operands", "narrow"), [(3, rounded), (2, rounded), (3, truncated)])
def test_tf32_in_a_recurrent_layer(kernel, operands, narrow):
    kernel("mkldnn_rnn_layer", first(operands, narrow))
    report = onnxdiff.check(lstm(), ROWS)
    assert causes(report) == [("precision", "forward")], report
    assert "TF32" in report.findings[0].message and "cudnn.rnn.fp32_precision" in report.findings[0].fix


def test_another_fault_of_that_size_in_a_recurrent_layer_is_not_called_tf32(kernel):
    kernel("mkldnn_rnn_layer", first(3, lambda x: x * 1.0002))
    report = onnxdiff.check(lstm(), ROWS)
    assert report.findings and ("precision", "forward") not in causes(report), report


def test_tf32_that_truncates(kernel):
    kernel("mkldnn_convolution", first(2, truncated))
    kernel("_slow_conv2d_forward", first(2, truncated))
    [finding] = onnxdiff.check(conv(), IMAGES).findings
    assert finding.cause == "precision" and "Truncating its operands to TF32" in finding.evidence


@pytest.mark.parametrize(
    ("narrow", "cause"), [(rounded, "precision"), (truncated, "precision"), (lambda x: x * 1.01, "kernel")]
)
def test_a_backward_pass_is_blamed_on_tf32_only_if_that_reproduces_it(kernel, narrow, cause):
    kernel("convolution_backward", first(3, narrow))
    report = onnxdiff.check(conv(), IMAGES, backward=True)
    assert causes(report) == [(cause, "backward")], report
    assert ("cudnn.conv.fp32_precision" in report.findings[0].fix) == (cause == "precision")


def test_a_recurrent_layer_has_gradients_in_eval_mode(kernel):
    def as_cudnn(*given):
        if not given[18]:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return given

    kernel("mkldnn_rnn_layer_backward", as_cudnn)
    a, b = (lstm(num_layers=2, dropout=0.5).eval() for _ in "ab")
    with pytest.raises(RuntimeError, match="training mode"):
        a(torch.tensor(ROWS)).sum().backward()
    report = onnxdiff.compare(a, b, ROWS, backward=True)
    assert (report.verdict, report.coverage.not_judged, report.notes) == ("match", 0, ()), report
    assert (a.layer.training, a.layer.dropout) == (False, 0.5)


TORCH = framework_named("torch")


@pytest.mark.parametrize("advice", [*TORCH.tf32_switches.values(), TORCH.determinism])
def test_exports_work_under_each_switch_that_is_advised_and_leave_it_set(advice, set_precision, request):
    for backend in (torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul):
        set_precision(backend, backend.fp32_precision)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    environment = load_converter("torch").environment
    before = environment()
    exec(re.fullmatch(r"(?:Set|Call) (.*)\.", advice)[1])
    switched = environment()
    report = onnxdiff.check(nn.Linear(16, 2), ROWS)
    assert (report.verdict, report.coverage.opaque_calls) == ("match", {"a": 0}), report
    assert before != switched == environment()


def test_the_advised_switch_ends_autocast():
    switch = re.search(r"torch\.autocast.*\)", TORCH.autocast_switch)[0]
    with torch.autocast("cpu"), eval(switch, {"torch": torch, "device_type": "cpu"}):
        assert nn.Linear(16, 2)(torch.tensor(ROWS)).dtype == torch.float32


def test_paddle_starts_under_its_advised_variables_and_records_them():
    words = framework_named("paddle")
    variables = dict(re.findall(r"(\w+)=(\d)", f"{words.determinism} {words.full_precision('conv2d', 'tf32')}"))
    code = "from onnxdiff_paddle import converter; print(converter.environment())"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)
    assert len(variables) == 3 and "'NVIDIA_TF32_OVERRIDE': '0'" in done.stdout, done.stderr
