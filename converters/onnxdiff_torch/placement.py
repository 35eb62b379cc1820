"""Which device a model is to run on, and whether it may be moved there."""

from contextlib import AbstractContextManager, nullcontext
from itertools import chain

import torch

from onnxdiff.converter import OnnxdiffError


def device_for(model: torch.nn.Module, name: str | None) -> torch.device:
    """The device that takes the model's inputs. With no name, the model stays where it is."""
    homes = {path: tensor.device for path, tensor in chain(model.named_parameters(), model.named_buffers())}
    if absent := [path for path, home in homes.items() if home.type == "meta"]:
        raise OnnxdiffError(
            f"{absent[0]} is on the meta device, so it has no values to compare. A device_map does that to the layers "
            'that it offloads. Give the model enough GPUs, or load it with device_map="cpu".'
        )
    first = next(iter(homes.values()), torch.device("cpu"))
    if name is None:
        return first
    if not is_dispatched(model):
        return _named(name)
    if all(name in (home.type, str(home)) for home in homes.values()):
        return first
    places = ", ".join(sorted(set(map(str, homes.values()))))
    raise OnnxdiffError(
        f"A device_map has put this model on {places}, and its hooks would not follow the weights to {name}. "
        "Name no device for this side, or change the device_map."
    )


def is_dispatched(model: torch.nn.Module) -> bool:
    """Whether hooks of accelerate send the layers' inputs to fixed devices."""
    hooks = [layer._hf_hook for layer in model.modules() if "_hf_hook" in vars(layer)]
    chained = [inner for hook in hooks for inner in getattr(hook, "hooks", [hook])]
    return any(getattr(hook, "execution_device", None) is not None for hook in chained)


def default_device(device: str) -> AbstractContextManager[None]:
    """A bare `.cuda()` in the model, and the GPU that `environment` names, go by the current device."""
    target = _named(device)
    return torch.cuda.device(target) if target.type == "cuda" else nullcontext()  # type: ignore[return-value]


def _named(name: str) -> torch.device:
    device = torch.device(name)
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise OnnxdiffError(f"torch finds {count} CUDA devices, so it cannot run on {name}. Choose another device.")
    torch.cuda.init()
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
