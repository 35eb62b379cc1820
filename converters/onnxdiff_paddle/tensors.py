"""Tensors to and from NumPy, on any device and with any strides."""

from math import prod
from typing import Any

import ml_dtypes
import numpy as np
import paddle

from onnxdiff.converter import Traits
from onnxdiff_paddle.autocast import Amp
from onnxdiff_paddle.listener import unheard

_CPU = paddle.CPUPlace()  # Reading a device's name takes a third of the time of a small copy.
_WORTH_SHARING = 1 << 12  # `numpy()` copies, and a recorded run reads each tensor three times.


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


def is_tensor(candidate: Any) -> bool:
    """Fused kernels return a tensor without memory for each output that nobody asked for. That is no value."""
    if not isinstance(candidate, paddle.Tensor):
        return False
    return candidate._is_initialized() or candidate._is_dense_tensor_hold_allocation()


def device_of(tensor: paddle.Tensor) -> str:
    place = tensor.place
    return f"cuda:{place.gpu_device_id()}" if place.is_gpu_place() else "cpu"


def paddle_device(device: str) -> str:
    return device.replace("cuda", "gpu")


def traits(tensor: paddle.Tensor) -> Traits:
    return Traits(
        shape=tuple(tensor.shape),
        dtype=dtype_name(tensor.dtype),
        device=device_of(tensor),
        strides=tuple(tensor.strides),
        # Paddle counts offsets in bytes. An empty tensor has no memory, and so shares none.
        storage=tensor.data_ptr() - tensor.offset if tensor._is_initialized() and all(tensor.shape) else id(tensor),
        offset=tensor.offset // tensor.element_size(),
        requires_grad=not tensor.stop_gradient,
    )


@unheard
def to_array(tensor: paddle.Tensor) -> np.ndarray:
    if prod(tensor.shape) > _WORTH_SHARING and _can_share(tensor):
        return np.from_dlpack(tensor.detach())
    array = tensor.numpy()
    return array.view(ml_dtypes.bfloat16) if array.itemsize == 2 and tensor.dtype == paddle.bfloat16 else array


def _can_share(tensor: paddle.Tensor) -> bool:
    is_plain = tensor.dtype == paddle.float32 and tensor.place.is_cpu_place() and tensor.is_dense()
    return is_plain and tensor.is_contiguous() and hasattr(tensor, "__dlpack__")


@unheard
def to_tensor(array: np.ndarray, device: str, like: Traits | None = None) -> paddle.Tensor:
    storage = _storage_for(array, like) if like else None
    if like and storage is not None:
        offset = like.offset * array.itemsize
        with Amp().applied():
            tensor = paddle.as_strided(_copy(storage, device), like.shape, like.strides, offset).detach()
    else:
        tensor = _copy(array, device)
    if like and like.requires_grad:
        tensor.stop_gradient = False
    return tensor


@unheard
@Amp().applied()
def assign(tensor: paddle.Tensor, array: np.ndarray) -> None:
    """`set_value` may give the tensor new memory, and the weights of a recurrent layer must stay in their block."""
    values = _copy(array, device_of(tensor)).astype(tensor.dtype).reshape(tensor.shape)
    with paddle.no_grad():
        paddle.assign(values, tensor.detach())


@unheard
def rows(tensor: paddle.Tensor, start: int, stop: int) -> paddle.Tensor:
    if tensor.shape[0] == stop - start == 1 and tensor.is_contiguous():
        # The slice of a single row is the tensor itself, which would count the write. That of its elements is not.
        return tensor.detach().flatten()._slice(0, prod(tensor.shape)).reshape(tensor.shape)
    return tensor._slice(start, stop)


def share(tensor: paddle.Tensor, array: np.ndarray) -> None:
    tensor.get_tensor().set(_as_paddle_spells_it(array), paddle.CPUPlace(), zero_copy=True)


def _copy(array: np.ndarray, device: str) -> paddle.Tensor:
    values = _as_paddle_spells_it(np.asarray(array, order="C"))
    if device == "cpu":  # This is what `to_tensor` ends in, and takes half its time.
        return paddle.Tensor(value=values, place=_CPU, persistable=False, zero_copy=False, stop_gradient=True)
    with Amp().applied():
        return paddle.to_tensor(values, place=paddle_device(device))


def _as_paddle_spells_it(array: np.ndarray) -> np.ndarray:
    return array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array


def _storage_for(array: np.ndarray, like: Traits) -> np.ndarray | None:
    """Flat memory that shows the array through `like`'s strides. None if a plain copy does, or if no memory can."""
    if array.shape != like.shape or not array.size or not array.ndim:
        return None
    if not like.offset and like.strides == tuple(prod(like.shape[axis + 1 :]) for axis in range(array.ndim)):
        return None
    last = like.offset + sum((size - 1) * max(stride, 0) for size, stride in zip(like.shape, like.strides, strict=True))
    storage = np.zeros(last + 1, array.dtype)
    byte_strides = [stride * array.itemsize for stride in like.strides]
    view = np.lib.stride_tricks.as_strided(storage[like.offset :], like.shape, byte_strides)
    view[...] = array
    # The elements of a broadcast view share memory, so it cannot hold values that were drawn afresh.
    return storage if view.tobytes() == array.tobytes() else None
