"""Which device ONNX Runtime and a live model use, with stand-ins for what a GPU build offers."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
import paddle
import pytest
import torch
from torch_models import draw, seeded

import onnxdiff
from onnxdiff.core.inputs import Inputs
from onnxdiff.reference import runtime
from onnxdiff.sides import loading, packages
from onnxdiff.sides.names import find_model
from onnxdiff.sides.onnx_side import OnnxSide
from onnxdiff_paddle import state
from onnxdiff_torch import placement
from onnxdiff_torch.adapter import TorchConverter
from onnxdiff_torch.arguments import bind

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
X = draw(2, 3)


def linear():
    return seeded(lambda: torch.nn.Linear(3, 3))


class CudaBuild:
    """onnxruntime-gpu as pip installs it. It computes on the CPU."""

    def __init__(self):
        self.has_cudnn, self.preloaded, self.factor, self.gpus = True, False, 1, set()
        self._real = onnxruntime.InferenceSession

    def preload_dlls(self):
        print("Failed to load libcufft")
        self.preloaded = True

    def session(self, model, options, providers, **more):
        session = self._real(model, options, providers=[CPU], **more)
        if providers[0] == CPU or not self.preloaded:
            return session
        assert providers[0][1]["use_tf32"] == "0"

        def run(*given, on_cpu=session.run):
            if b"Conv" in model and not self.has_cudnn:
                raise RuntimeError("libcudnn.so.9: cannot open shared object file")
            self.gpus.add(providers[0][1]["device_id"])
            return [result * self.factor for result in on_cpu(*given)]

        session.run, session.get_providers = run, lambda: [CUDA, CPU]
        return session


@pytest.fixture
def cuda_build(monkeypatch):
    build = CudaBuild()
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", build.preload_dlls)
    monkeypatch.setattr(onnxruntime, "InferenceSession", build.session)
    runtime.usable.cache_clear()
    yield build
    runtime.usable.cache_clear()
    runtime._session.cache_clear()
    runtime._small_session.cache_clear()


@pytest.fixture
def moves(monkeypatch):
    """torch claims to run wherever it is told to, and each real change of device is listed."""
    homes, listed = {}, []
    running, to_tensor = TorchConverter.running, TorchConverter.to_tensor

    @contextmanager
    def on_device(self, model, device):
        home, homes[model] = homes.get(model, "cpu"), device
        listed.extend([device] * (home != device))
        yield
        homes[model] = home
        listed.extend([home] * (home != device))

    @contextmanager
    def claiming(self, model, *, train, device):
        with self.on_device(model, device) if device else nullcontext(), running(self, model, train=train, device=None):
            yield homes.get(model, "cpu")

    monkeypatch.setattr(TorchConverter, "on_device", on_device)
    monkeypatch.setattr(TorchConverter, "running", claiming)
    monkeypatch.setattr(TorchConverter, "to_tensor", lambda self, x, device, like=None: to_tensor(x, "cpu", like))
    return listed


def references(report):
    return [side.environment["reference"] for side in report.sides.values()]


def test_the_provider_follows_each_sides_device(cuda_build, moves, capsys):
    assert references(onnxdiff.check(linear(), X, device="cpu")) == [CPU] and not cuda_build.preloaded
    assert references(onnxdiff.compare(linear(), linear(), X, device_a="cuda:1", device_b="cpu")) == [CUDA, CPU]
    assert cuda_build.gpus == {"1"} and capsys.readouterr() == ("", "")


def test_without_cudnn_the_cpu_is_used_and_named(cuda_build, moves):
    cuda_build.has_cudnn = False
    report = onnxdiff.check(linear(), X, device="cuda:0")
    assert (report.verdict, references(report), cuda_build.gpus) == ("match", [CPU], set())


def test_a_wrong_cuda_kernel_of_onnx_runtime_is_named(cuda_build, moves):
    cuda_build.factor = 2
    [finding] = onnxdiff.check(linear(), X, device="cuda:0").findings
    assert finding.cause == "runtime" and "on cuda:0" in finding.evidence


@pytest.mark.parametrize(("device", "provider"), [("cpu", CPU), ("cuda:2", CUDA)])
def test_an_onnx_file_says_where_it_ran(cuda_build, tmp_path, device, provider):
    text = '<ir_version: 10, opset_import: ["": 18]> g (float[2, 3] x) => (float[2, 3] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    found = OnnxSide(tmp_path / "m.onnx", Inputs((X,)), folder=tmp_path, device=device).capture().environment
    assert (found["device"], found["reference"], bool(cuda_build.gpus)) == (device, provider, provider == CUDA)


def test_a_live_model_is_moved_once(moves):
    assert onnxdiff.check(linear(), X, device="cuda:1", backward=True).verdict == "match"
    assert moves == ["cuda:1", "cpu"]


def test_one_model_on_both_sides_is_where_each_wants_it(moves):
    model = linear()
    report = onnxdiff.compare(model, model, X, device_a="cuda:1")
    assert [side.environment["device"] for side in report.sides.values()] == ["cuda:1", "cpu"]


def test_torch_makes_the_sides_gpu_the_current_one(monkeypatch):
    current = [0]

    @contextmanager
    def device(target):
        current.append(target.index)
        yield
        current.pop()

    stand_ins = {
        **{"device": device, "device_count": lambda: 2, "init": lambda: None, "is_initialized": lambda: True},
        **{"get_rng_state_all": list, "set_rng_state_all": len, "get_device_capability": lambda: (7 + current[-1], 0)},
        "get_device_name": lambda: ["V100", "A100"][current[-1]],
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    with TorchConverter().running(torch.nn.ReLU(), train=False, device="cuda:1"):
        found = TorchConverter().environment()
    assert (found["gpu"], found["compute_capability"], current) == ("A100", "8.0", [0])


def test_paddle_names_the_sides_gpu(monkeypatch):
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:1")
    monkeypatch.setattr(paddle.device.cuda, "get_device_name", lambda index=0: ["V100", "A100"][index])
    monkeypatch.setattr(paddle.device.cuda, "get_device_capability", lambda index=0: (7 + index, 0))
    for name in ("get_cudnn_switch", "get_cublas_switch"):
        monkeypatch.setattr(state.core, name, lambda: True, raising=False)
    assert (state.environment()["gpu"], state.environment()["compute_capability"]) == ("A100", "8.0")


def test_two_builds_of_cudnn_are_pointed_out_on_a_gpu(moves, monkeypatch, tmp_path, request):
    for name in ("nvidia_cudnn_cu12", "nvidia_cudnn_cu13", "nvidia_cublas_cu12"):
        (tmp_path / f"{name}-9.0.dist-info").mkdir()
        Path(tmp_path, f"{name}-9.0.dist-info", "METADATA").write_text(f"Name: {name}\nVersion: 9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    packages.overwritten_packages.cache_clear()
    request.addfinalizer(packages.overwritten_packages.cache_clear)
    assert not onnxdiff.check(linear(), X).notes
    [note] = onnxdiff.check(linear(), X, device="cuda:0").notes
    assert "libraries: nvidia-cudnn-cu12 and nvidia-cudnn-cu13. " in note.message
    with pytest.raises(onnxdiff.OnnxdiffError, match="nvidia-cudnn-cu12 and"):
        onnxdiff.check(linear(), X.T, device="cuda:0")


@pytest.mark.parametrize(("chosen", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_before_onnx_runtime_loads_unless_chosen(chosen, expected):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | chosen
    code = "import onnxdiff, os, sys; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == f"{expected} False\n"


@pytest.mark.parametrize(("gpus", "built_on"), [(2, "gpu:1"), (0, "gpu:0")])
def test_paddle_builds_the_model_on_the_sides_gpu_if_it_has_that(monkeypatch, tmp_path, gpus, built_on):
    current = ["gpu:0"]
    monkeypatch.setattr(state, "_gpu_count", lambda: gpus)
    monkeypatch.setattr(paddle, "set_device", current.append)
    monkeypatch.setattr(paddle, "get_device", lambda: current[-1])
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", [*sys.argv])
    # A worker has not imported Paddle yet, and this process has.
    monkeypatch.setattr(loading, "after_import", lambda names, action: nullcontext(action("paddle")))
    file = tmp_path / f"built_with_{gpus}.py"
    file.write_text("import paddle\nmodel = paddle.nn.ReLU()\nmodel.built_on = paddle.get_device()\n")
    with ExitStack() as held:
        _, model, _ = loading.load_with_recipe(find_model(f"{file}:model"), "cuda:1", held, lambda: None, tmp_path)
    assert (model.built_on, current[-1]) == (built_on, "gpu:0")


def dispatched(*devices):
    """Stands for a model that a device_map has spread over these devices. It has no real weights."""
    model = torch.nn.Sequential(*(torch.nn.ReLU() for _ in devices))
    for layer, device in zip(model, devices, strict=True):
        layer._hf_hook = SimpleNamespace(hooks=[SimpleNamespace(execution_device=device)])
        layer._buffers["weight"] = SimpleNamespace(device=torch.device(device))
    model.named_buffers = lambda: [(f"{at}.weight", layer.weight) for at, layer in enumerate(model)]
    model.to = lambda *_: pytest.fail("the weights were moved away from their hooks")
    return model


def test_a_dispatched_model_stays_on_its_gpus():
    model = dispatched("cuda:1", "cuda:0")
    with TorchConverter().on_device(model, "cuda"):
        assert placement.device_for(model, "cuda") == torch.device("cuda:1")


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_dispatched_model_is_refused_another_device(device):
    with pytest.raises(onnxdiff.OnnxdiffError, match="device_map has put this model on cuda:0, cuda:1"):
        onnxdiff.check(dispatched("cuda:1", "cuda:0"), X, device=device)


def test_an_offloaded_layer_is_named():
    model = torch.nn.Sequential(linear(), torch.nn.Linear(3, 3, device="meta"))
    with pytest.raises(onnxdiff.OnnxdiffError, match=r'1\.weight is on the meta device.*device_map="cpu"'):
        onnxdiff.check(model, X)


def test_with_the_real_hooks_of_accelerate(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    hooked, offloaded = (
        accelerate.dispatch_model(torch.nn.Sequential(linear()), {"0": home}, "cpu", None, tmp_path, force_hooks=True)
        for home in ("cpu", "disk")
    )
    assert placement.is_dispatched(hooked) and not placement.is_dispatched(linear())
    assert onnxdiff.compare(hooked, linear(), X, device="cpu").verdict == "match"
    with pytest.raises(onnxdiff.OnnxdiffError, match=r"0\.weight is on the meta device"):
        onnxdiff.check(offloaded, X)


def test_a_hooks_move_to_a_gpu_by_its_number_names_a_device():
    assert bind(torch.Tensor.to, "to", (torch.ones(1), 1), {}).positional == ("input", "device")
