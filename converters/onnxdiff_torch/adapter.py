"""The `Converter` for torch."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import metadata
from itertools import chain
from pathlib import Path

import onnx
import torch

from onnxdiff.converter import Catalogue, Compiler, Converter, Example, not_installed
from onnxdiff_torch import distributed, placement, pretrained, profiling, sharded, tensors, training, watching
from onnxdiff_torch.autocast import State, autocast_state, autocasting
from onnxdiff_torch.catalogue import CATALOGUE
from onnxdiff_torch.listening import listening, patched, unpatched


class TorchConverter(Converter):
    name = "torch"
    holds_large_weights = True
    to_array = staticmethod(tensors.to_array)
    to_tensor = staticmethod(tensors.to_tensor)
    traits = staticmethod(tensors.traits)
    assign = staticmethod(tensors.assign)
    rows = staticmethod(tensors.rows)
    share = staticmethod(tensors.share)
    default_device = staticmethod(placement.default_device)
    library_model = staticmethod(pretrained.library_model)
    listening = staticmethod(listening)
    copy = staticmethod(lambda tensor: tensor.clone())
    pick = staticmethod(training.pick)
    with_backward = staticmethod(training.with_backward)
    backward = staticmethod(training.backward)
    take_gradient = staticmethod(training.take_gradient)
    set_gradient = staticmethod(training.set_gradient)
    optimizer = staticmethod(training.optimizer)
    kernels = staticmethod(profiling.kernels)
    bypassed = watching.BYPASSED
    watch_gradient = staticmethod(watching.watch_gradient)
    gradient = staticmethod(watching.gradient)
    watching_loop = staticmethod(watching.watching_loop)
    rank = staticmethod(watching.rank)
    unwrapped = staticmethod(watching.unwrapped)
    is_fully_sharded = staticmethod(watching.is_fully_sharded)
    shard_of = staticmethod(sharded.shard_of)
    optimized = staticmethod(watching.optimized)
    layer_class = torch.nn.Module
    local = staticmethod(distributed.local)
    gradients_on = staticmethod(torch.is_grad_enabled)

    def __init__(self, autocast: State = ()) -> None:
        self._autocast = autocast

    def as_in_this_thread(self) -> "TorchConverter":
        return TorchConverter(state) if (state := autocast_state()) else self

    def catalogue(self) -> Catalogue:
        return CATALOGUE

    def prepare(self) -> AbstractContextManager[None]:
        # From before the import, so that a model file's `squash = Squash.apply` is recorded too.
        return patched()

    def unpatched(self) -> AbstractContextManager[None]:
        return unpatched()

    def is_model(self, candidate: object) -> bool:
        return isinstance(candidate, torch.nn.Module)

    def is_tensor(self, candidate: object) -> bool:
        return isinstance(candidate, torch.Tensor) and not torch.nn.parameter.is_lazy(candidate)

    def modules(self, model: torch.nn.Module) -> Mapping[str, torch.nn.Module]:
        return dict(model.named_modules())

    def parameters(self, model: torch.nn.Module) -> Mapping[str, torch.Tensor]:
        named = chain(model.named_parameters(), model.named_buffers())
        return {name: tensor for name, tensor in named if self.is_tensor(tensor)}

    def unsaved(self, model: torch.nn.Module) -> set[str]:
        layers = model.named_modules()
        return {f"{path}.{name}".lstrip(".") for path, layer in layers for name in layer._non_persistent_buffers_set}

    def state(self, model: torch.nn.Module) -> Mapping[str, torch.Tensor]:
        return model.state_dict(keep_vars=True)

    def buffers(self, model: torch.nn.Module) -> list[torch.Tensor]:
        return list(model.buffers())

    def save_weights(self, model: torch.nn.Module, path: Path) -> None:
        torch.save(model.state_dict(), path)

    @contextmanager
    def on_device(self, model: torch.nn.Module, device: str) -> Iterator[None]:
        homes = {name: tensor.device for name, tensor in self.parameters(model).items()}
        gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
        target = placement.device_for(model, device)
        try:
            if set(homes.values()) != {target} and not placement.is_dispatched(model):
                model.zero_grad()
                model.to(target)
            yield
        finally:
            for name, tensor in self.parameters(model).items():
                if tensor.device != homes.get(name, tensor.device):
                    tensor.data = tensor.data.to(homes[name])
            for parameter, gradient in gradients:
                parameter.grad = gradient

    @contextmanager
    def running(self, model: torch.nn.Module, *, train: bool, device: str | None) -> Iterator[str]:
        target = placement.device_for(model, device)
        with ExitStack() as undo:
            undo.callback(self.set_random_state, self.random_state())
            if device:
                undo.enter_context(self.on_device(model, device))
            undo.enter_context(self.default_device(str(target)))
            for parameter in model.parameters():
                undo.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            for layer in model.modules():
                undo.callback(setattr, layer, "training", layer.training)
            model.train(train)
            casting = autocasting(self._autocast) if self._autocast else nullcontext()
            with torch.inference_mode(False), torch.enable_grad(), casting:
                yield str(target)

    @contextmanager
    def without_gradients(self) -> Iterator[None]:
        with torch.no_grad():
            yield

    def saving_nothing(self) -> AbstractContextManager[None]:
        return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _not_saved)

    def random_state(self) -> tuple[bytes, ...]:
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return tuple(state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpus))

    def set_random_state(self, state: tuple[bytes, ...]) -> None:
        on_cpu, *on_gpus = (torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in state)
        torch.set_rng_state(on_cpu)
        torch.cuda.set_rng_state_all(on_gpus)

    def export(self, examples: Sequence[Example]) -> list[onnx.ModelProto | str]:
        # Importing the exporter takes seconds, which a run with a warm cache is spared.
        from onnxdiff_torch.export import export

        return export(examples)

    def compiler(self, backend: str | None) -> Compiler:
        # Importing the compiler takes seconds too.
        from onnxdiff_torch.compiling import compiler

        return compiler(backend)

    def environment(self) -> Mapping[str, str]:
        try:
            exporter = metadata.version("onnxscript")
        except metadata.PackageNotFoundError as error:
            raise not_installed("onnxscript", self.name) from error
        backends = torch.backends
        settings = {
            "version": torch.__version__,
            "onnxscript": exporter,
            "cuda.matmul.fp32_precision": backends.cuda.matmul.fp32_precision,
            "cudnn.conv.fp32_precision": backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
            "cudnn.rnn.fp32_precision": backends.cudnn.rnn.fp32_precision,  # type: ignore[attr-defined]
            "mkldnn.matmul.fp32_precision": backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
            "mkldnn.conv.fp32_precision": backends.mkldnn.conv.fp32_precision,  # type: ignore[attr-defined]
            "cudnn.enabled": backends.cudnn.enabled,
            "cudnn.benchmark": backends.cudnn.benchmark,
            "cudnn.deterministic": backends.cudnn.deterministic,
            "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
            "NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE", "unset"),
        }
        if torch.cuda.is_initialized():
            settings |= {"gpu": torch.cuda.get_device_name(), "cuda": torch.version.cuda}
            settings["cudnn"] = backends.cudnn.version()
            settings["compute_capability"] = ".".join(map(str, torch.cuda.get_device_capability()))
        return {name: str(value) for name, value in settings.items()}


def _not_saved(packed: None) -> torch.Tensor:
    raise RuntimeError("this run saved nothing for a backward pass")


converter = TorchConverter()
