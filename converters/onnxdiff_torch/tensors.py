"""Move values between torch and NumPy, keeping the dtypes that NumPy lacks and the strides that kernels see."""

from math import prod

import numpy as np
import torch

from onnxdiff.converter import Traits
from onnxdiff_torch.distributed import local

_SAME_WIDTH = {1: (torch.uint8, np.uint8), 2: (torch.int16, np.int16)}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = _dense(local(tensor).detach()).cpu().resolve_conj().resolve_neg()
    if tensor._is_zerotensor():  # Some gradients of zero have no memory, and DLPack would show other data.
        tensor = tensor.clone()
    name = dtype_name(tensor.dtype)
    if _numpy_lacks(name):
        return tensor.view(_SAME_WIDTH[tensor.element_size()][0]).numpy(force=True).view(name)
    # Through DLPack, since `numpy()` would forbid the model to resize this tensor later.
    return np.from_dlpack(tensor)


def to_tensor(array: np.ndarray, device: str, like: Traits | None = None) -> torch.Tensor:
    tensor = _sharing(np.array(array, order="C")).to(device)
    if like is None:
        return tensor
    if like.shape == array.shape and like.strides != tensor.stride():
        tensor = _with_strides(tensor, like.strides)
    return tensor.requires_grad_(like.requires_grad and (tensor.is_floating_point() or tensor.is_complex()))


def traits(tensor: torch.Tensor) -> Traits:
    tensor, requires_grad = local(tensor), tensor.requires_grad
    shape = tuple(tensor.shape)
    if tensor.layout == torch.strided and not tensor.is_quantized:
        dtype, strides = tensor.dtype, tensor.stride()
        storage, offset = tensor.untyped_storage().data_ptr(), int(tensor.storage_offset())
    else:
        dtype = torch.float32 if tensor.is_quantized else tensor.dtype
        strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
        storage, offset = id(tensor), 0
    return Traits(shape, dtype_name(dtype), str(tensor.device), strides, storage, offset, requires_grad)


def assign(tensor: torch.Tensor, array: np.ndarray) -> None:
    if tuple(tensor.shape) != array.shape:
        raise ValueError(f"cannot assign shape {array.shape} to a tensor of shape {tuple(tensor.shape)}")
    target, source = tensor.data, to_tensor(array, "cpu")
    for axis, stride in enumerate(target.stride()):
        # An expanded tensor refuses writes, and one slice of it is all that it stores.
        if stride == 0 and target.shape[axis] > 1:
            target, source = target.narrow(axis, 0, 1), source.narrow(axis, 0, 1)
    target.copy_(source)
    # Autocast keeps its casts of weights until the outermost block ends, and that may be the caller's.
    torch.clear_autocast_cache()


def rows(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return tensor.data[start:stop]


def share(tensor: torch.Tensor, array: np.ndarray) -> None:
    tensor.data = _sharing(array)


def _sharing(array: np.ndarray) -> torch.Tensor:
    if _numpy_lacks(array.dtype.name):
        return torch.from_numpy(array.view(_SAME_WIDTH[array.itemsize][1])).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def _numpy_lacks(dtype: str) -> bool:
    return dtype.startswith(("bfloat", "float8"))


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor itself where the strides overlap (as after `expand`) and so cannot hold its values."""
    if tensor.numel() == 0:
        return tensor
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    strided = tensor.new_zeros(extent).as_strided(tensor.shape, strides).detach()
    slices = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
    strided[slices] = tensor[slices]
    return strided if bool(((strided == tensor) | (tensor != tensor)).all()) else tensor
