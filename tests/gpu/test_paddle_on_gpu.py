"""What only Paddle has on a GPU: its fused kernels, and the known differences that hold only on its CPU."""

import importlib

import numpy as np
import paddle
import pytest
from gpu_models import draw, model
from paddle.incubate.nn import functional as fused

import onnxdiff

pytestmark = pytest.mark.gpu

F = paddle.nn.functional
flash = importlib.import_module("paddle.nn.functional.flash_attention")
HEADS = draw(2, 16, 2, 32)


@pytest.fixture(autouse=True)
def on_gpu(needs):
    needs("paddle", gpus=1)


@pytest.mark.parametrize("causal", [True, False])
def test_flash_attention_is_judged(causal):
    if paddle.device.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no flash attention")
    port = model("paddle", lambda s, x: flash.flash_attention(x, x, x, causal=causal)[0])
    reference = model("paddle", lambda s, x: F.scaled_dot_product_attention(x, x, x, is_causal=True))
    report = onnxdiff.compare(port, reference, (HEADS / 4).astype("float16"), device="cuda")
    assert report.verdict == ("match" if causal else "mismatch"), str(report)


def test_a_fused_norm_matches_its_formula():
    port = model("paddle", lambda s, x: fused.fused_rms_norm(x, paddle.ones([32]), None, 1e-6, 3)[0])
    reference = model("paddle", lambda s, x: x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6))
    report = onnxdiff.compare(port, reference, HEADS, device="cuda")
    assert report.verdict == "match", str(report)


def test_fused_rope_without_values_matches_itself():
    a, b = (model("paddle", lambda s, x: fused.fused_rotary_position_embedding(x, x * 2)[:2]) for _ in range(2))
    report = onnxdiff.compare(a, b, HEADS, device="cuda")
    assert report.verdict == "match", str(report)


def test_three_known_differences_do_not_hold_on_a_gpu():
    x = paddle.to_tensor([0.0, 0.5, 2.0], place="gpu:0", stop_gradient=False)
    F.leaky_relu(x, 0.25).sum().backward()
    found = [float(x.grad[0]), float(F.hardshrink(x)[1]), float(x.erfinv()[2])]
    np.testing.assert_array_equal(found, [0.25, 0, np.nan])
