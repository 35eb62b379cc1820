"""Kernels that exist only for GPUs, with CPU stand-ins that return and launch as the real ones do."""

import ctypes
import importlib

import numpy as np
import paddle
import pytest
import torch
from kits import PADDLE, TORCH, weight
from paddle.incubate.nn import functional as fused
from torch_models import opened

import onnxdiff
from onnxdiff.recording import in_place
from onnxdiff_paddle import names

flash = importlib.import_module("paddle.nn.functional.flash_attention")
X = weight("x", 2, 5, 2, 8, scale=1)


def without_memory():
    """What a kernel returns for an output that nobody asked for."""
    return paddle._C_ops.unique(paddle.ones([1]), False, False, False, [], paddle.int64)[1]


@pytest.fixture
def kernels(monkeypatch):
    def flash_attn(q, k, v, seed, mask, dropout, causal, *_):
        assert paddle.in_dynamic_mode(), "paddle2onnx does not know this kernel"
        q, k, v = (each.transpose([0, 2, 1, 3]) for each in (q, k, v))
        scores = q @ k.transpose([0, 1, 3, 2]) * q.shape[-1] ** -0.5
        scores = scores + paddle.triu(paddle.full(scores.shape[-2:], -1e30 * causal, scores.dtype), 1)
        return (PADDLE.F.softmax(scores) @ v).transpose([0, 2, 1, 3]), without_memory(), scores.logsumexp(-1), None

    def rms_norm(x, bias, residual, scale, shift, epsilon, *_):
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * scale, without_memory(), without_memory()

    stand_ins = {"flash_attn": flash_attn, "fused_rms_norm_quant": rms_norm}
    for name, kernel in stand_ins.items():
        monkeypatch.setattr(paddle._C_ops, name, kernel)
    as_compiled = [(paddle._C_ops, name, f"paddle._C_ops.{name}") for name in stand_ins]
    monkeypatch.setattr(names, "kernels", lambda own=names.kernels: [*own(), *as_compiled])
    monkeypatch.setattr(flash, "_select_sdp", lambda _: "flash_attn")
    flags, own_flags = {"FLAGS_cudnn_deterministic": True}, paddle.get_flags
    monkeypatch.setattr(paddle, "get_flags", lambda asked: flags if asked == [*flags] else own_flags(asked))


def attention(x):
    q = x.transpose(1, 2)
    return TORCH.F.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2)


@pytest.mark.parametrize("causal", [True, False])
def test_flash_attention_is_one_call_whose_arguments_can_be_fixed(kernels, causal):
    port = PADDLE.block(lambda s, x: flash.flash_attention(x, x, x, causal=causal)[0].tanh())
    report = onnxdiff.compare(port, TORCH.block(lambda s, x: attention(x).tanh()), X)
    assert report.verdict == ("match" if causal else "mismatch"), report
    assert [(each.verified, "causal=True" in each.fix) for each in report.findings] == [(True, True)] * (not causal)


@pytest.mark.parametrize(
    ("run", "name", "outputs"),
    [
        (lambda s, x: fused.fused_rms_norm(x, s.scale, None, 1e-6, 3), "fused_rms_norm", 1),
        (lambda s, x: paddle._C_ops.flash_attn(x, x, x, None, None, 0.0, True), "flash_attn", 2),
    ],
)
def test_an_output_without_memory_is_no_value(kernels, no_export, run, name, outputs):
    model = PADDLE.block(lambda s, x: s.inner(x)[0], inner=PADDLE.block(run, scale=weight("scale", 8)))
    with opened(model, X) as (side, evaluator):
        [call] = evaluator.capture.calls
        assert (call.place.op.rpartition(".")[2], len(call.outputs)) == (name, outputs)
        assert len(side.replay(0, [evaluator.capture.tensors[each] for each in call.inputs])) == outputs


def test_an_empty_tensor_is_still_a_value(no_export):
    with opened(PADDLE.block(lambda s, x: x[x > 100] + 1), X) as (_, evaluator):
        assert [evaluator.capture.values[each].shape for each in evaluator.capture.outputs.values()] == [(0,)]


def memory_of(tensor):
    kind = ctypes.c_double if tensor.element_size() == 8 else ctypes.c_float
    return np.ctypeslib.as_array((kind * int(np.prod(tensor.shape))).from_address(tensor.data_ptr())).reshape(-1, 8)


def launched_norm(kit, epsilon):
    """As a Triton kernel is launched: on addresses, with a result that was allocated for it."""

    def run(s, x):
        out, rows = kit.ops.empty_like(x), memory_of(x)
        memory_of(out)[...] = rows / np.sqrt((rows * rows).mean(-1, keepdims=True) + epsilon) * memory_of(s.scale)
        return out

    return run


def written_norm(s, x):
    return x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt() * s.scale


def around(kit, norm):
    layers = {"norm": kit.block(norm, scale=weight("scale", 8)), "last": kit.linear(weight("last", 8, 8))}
    return kit.block(lambda s, x: s.last(s.norm(x.tanh())), **layers)


@pytest.mark.parametrize("kit", [PADDLE, TORCH], ids=["paddle", "torch"])
@pytest.mark.parametrize("epsilon", [1e-6, 1e-2])
def test_a_kernel_that_is_launched_on_addresses_is_judged_on_its_inputs(kit, epsilon):
    report = onnxdiff.compare(around(PADDLE, written_norm), around(kit, launched_norm(kit, epsilon)), X)
    assert report.verdict == ("match" if epsilon == 1e-6 else "mismatch"), report
    found = [(each.cause, each.b.module, "0.01" in each.fix) for each in report.findings]
    assert found == [("definition", "norm", True)] * (epsilon != 1e-6)


def test_a_kernel_that_tunes_itself_at_its_first_launch_is_replayed(monkeypatch, no_export):
    # With weights that stay in place, no plain run comes before the recorded one.
    monkeypatch.setattr(in_place, "MOST_COPIED", 0)
    monkeypatch.setattr(in_place, "SMALLEST_LEFT", 0)
    launch, tunings = launched_norm(TORCH, 1e-6), iter(range(3))

    def tuning(s, x):
        for _ in tunings:
            launch(s, x)
        return launch(s, x)

    with opened(around(TORCH, tuning), X) as (side, evaluator):
        [call] = [each for each in evaluator.capture.calls if each.place.op == "custom kernel"]
        inputs = [evaluator.capture.tensors[name] * (1 + (name == "norm.scale")) for name in call.inputs]
        np.testing.assert_array_equal(
            side.replay(call.index, inputs)[0], 2 * evaluator.capture.tensors[call.outputs[0]]
        )


def test_a_check_of_an_address_hides_no_call(no_export):
    model = TORCH.block(lambda s, x: x + torch.tensor([float(x.data_ptr() > 0)]))
    with opened(model, X) as (_, evaluator):
        assert evaluator.capture.calls[0].inputs == () and not evaluator.capture.readouts
