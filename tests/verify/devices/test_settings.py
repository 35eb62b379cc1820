import paddle
import pytest
import torch

from onnxdiff.core.capture import Capture
from onnxdiff.core.registry import load_converter
from onnxdiff.diagnose.notes.settings import setting_notes

ON_GPU = {"device": "cuda:0", "gpu": "A100", "compute_capability": "8.0"}
PADDLE_FLAGS = {
    "FLAGS_cudnn_allow_tf32": "True",
    "FLAGS_cublas_allow_tf32": "False",
    "FLAGS_cudnn_deterministic": "False",
    "FLAGS_use_accuracy_compatible_kernel": "True",
}


def real(framework, **changes):
    return {"framework": framework, **load_converter(framework).environment(), "device": "cpu", **changes}


def notes(a, b):
    return setting_notes(*(Capture((), {}, {}, {}, {}, environment) for environment in (a, b)))


@pytest.mark.parametrize("pair", [("paddle", "torch"), ("torch", "torch"), ("paddle", "paddle")])
def test_two_default_runs_on_the_cpu_get_no_note(pair):
    assert not notes(*map(real, pair))


def test_gpu_settings_do_not_matter_on_the_cpu(monkeypatch):
    before = real("torch")
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert real("torch") != before and not notes(before, real("torch"))


def test_a_model_left_on_the_cpu():
    device, tf32 = notes(real("torch", **ON_GPU), real("torch"))
    assert "Side b ran on the CPU" in device.message and "--device-b cuda" in device.fix
    assert tf32.cause == "precision" and "Side a: TF32 (cudnn.conv.fp32_precision=tf32)" in tf32.message


@pytest.mark.parametrize("off", [{"NVIDIA_TF32_OVERRIDE": "0"}, {"compute_capability": "7.0"}])
def test_tf32_that_cannot_run_is_not_mentioned(off):
    [device] = notes(real("torch", **ON_GPU | off), real("torch"))
    assert "CPU" in device.message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"FLAGS_cublas_allow_tf32": "True"}, "matrix products"),
        ({"NVIDIA_TF32_OVERRIDE": "0"}, "float32 (NVIDIA_TF32_OVERRIDE=0)"),
        ({"FLAGS_cudnn_deterministic": "True"}, "deterministic kernels"),
        ({"FLAGS_cudnn_exhaustive_search": "True"}, "cudnn.benchmark=False"),
        ({"FLAGS_use_accuracy_compatible_kernel": "False"}, "round as torch's do"),
        ({"gpu": "H100"}, "H100"),
    ],
)
def test_settings_are_compared_by_meaning(change, words):
    in_torch, in_paddle = real("torch", **ON_GPU), real("paddle", **ON_GPU | PADDLE_FLAGS)
    assert not notes(in_paddle, in_torch)
    assert any(words in note.message for note in notes(in_paddle | change, in_torch))


def test_settings_that_matter_on_the_cpu(set_precision):
    in_paddle, in_torch = real("paddle"), real("torch")
    set_precision(torch.backends.mkldnn.matmul, "bf16")
    assert "bfloat16" in notes(in_torch, real("torch"))[0].message
    paddle.set_flags({"FLAGS_use_accuracy_compatible_kernel": True})
    try:
        [note] = notes(in_paddle, real("paddle"))
    finally:
        paddle.set_flags({"FLAGS_use_accuracy_compatible_kernel": False})
    assert "FLAGS_use_accuracy_compatible_kernel=True" in note.message


@pytest.mark.parametrize("sparse", [{}, {"framework": "log", "device": ""}, {"device": "cuda:1"}])
def test_what_is_not_recorded_is_no_difference(sparse):
    assert not notes(sparse, real("torch", **ON_GPU))


def test_an_onnx_file_was_not_left_on_the_cpu():
    found = notes({"framework": "onnxruntime", "device": "cpu"}, real("torch", **ON_GPU))
    assert [note.cause for note in found] == ["precision"]
