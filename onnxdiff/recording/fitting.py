"""Fit inputs as users save them to the model, and say what would help when the model refuses them."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from onnxdiff.core.converter import Traits
from onnxdiff.core.inputs import Inputs
from onnxdiff.errors import OnnxdiffError

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_ID_TYPES = ("int16", "int32", "uint16", "uint32", "uint64")

_REPAIRS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "It runs with a batch axis in front: give x[None].": lambda x: x[None],
    "It runs with the channels moved to axis 1.": lambda x: np.moveaxis(x, -1, 1) if x.ndim > 2 else x,
    "It runs with the channels moved to the end.": lambda x: np.moveaxis(x, 1, -1) if x.ndim > 2 else x,
}


def fitted(inputs: Inputs, parameters: Iterable[Traits]) -> list[Inputs]:
    """The forms of the inputs to try, in order.

    Floats take the model's float type, or float32 where it has none. Ids become int64, which nearly every indexing
    call wants; the few that want them narrow get the second form, as do the few that want 8-bit floats. The last is
    the inputs as they were given.
    """
    sizes: Counter[str] = Counter()
    for parameter in parameters:
        if parameter.dtype in _FLOATS:
            sizes[parameter.dtype] += int(np.prod(parameter.shape))
    usual = max(sizes, key=sizes.__getitem__, default="float32")
    kept = set(sizes) or {"float16", "bfloat16"}
    cast = inputs.map_arrays(lambda x: _cast(x, usual) if x.dtype.name in set(_FLOATS) - kept else x)
    wider = dict.fromkeys(_ID_TYPES, "int64") | dict.fromkeys(_FLOAT8, usual)
    wide = cast.map_arrays(lambda x: x.astype(wider[x.dtype.name]) if x.dtype.name in wider else x)
    return list({tuple(array.dtype for array in form.arrays()): form for form in (wide, cast, inputs)}.values())


def repair_of(inputs: Inputs, runs: Callable[[Inputs], bool]) -> str | None:
    """A change to inputs that the model refuses. It is offered only after the model has run with it."""
    return next((advice for advice, repair in _REPAIRS.items() if runs(inputs.map_arrays(repair))), None)


def advice_on(inputs: Inputs) -> str:
    """What to do about inputs that the model refuses, where no repair helps."""
    if any(array.dtype == np.uint8 and array.ndim == 3 for array in inputs.arrays()):
        return "An image arrives as uint8 [height, width, 3]. Prepare it in the file's call_model(model, image)."
    return "Check that the inputs' number, names, shapes and dtypes are what forward() expects."


def _cast(array: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = array.astype(dtype, copy=False)
    if np.any(np.isinf(cast) & np.isfinite(array)):
        raise OnnxdiffError(f"A {array.dtype.name} input has values too large for the model's {dtype}. Scale it down.")
    return cast
