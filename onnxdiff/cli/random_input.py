"""Draw the arrays of `--random-input [NAME=]8x3x224x224[:dtype[:low..high]]`."""

import re
from collections.abc import Sequence

import numpy as np

from onnxdiff.core.inputs import Inputs
from onnxdiff.errors import OnnxdiffError

_FORM = re.compile(r"(?:(?P<name>\w+)=)?(?P<shape>\d+(?:x\d+)*)(?::(?P<dtype>\w+)(?::(?P<low>.+?)\.\.(?P<high>.+))?)?")


def with_random_inputs(inputs: Inputs, options: Sequence[str], seed: int) -> Inputs:
    """The drawn arrays follow the given ones. Each has its own stream, so that adding one leaves the others alone."""
    args, kwargs = list(inputs.args), dict(inputs.kwargs)
    for position, option in enumerate(options):
        try:
            form = _FORM.fullmatch(option)
            if form is None:
                raise ValueError("it is not a shape")
            array = _draw(form, np.random.default_rng([seed, position]))
        except (ValueError, TypeError, OverflowError, MemoryError) as error:
            raise OnnxdiffError(
                f"Cannot draw --random-input {option}: {error}. "
                "Write it as in 8x3x224x224, 8x3:float16:-1..1 or ids=2x128:int64:0..30521."
            ) from error
        if form["name"] in kwargs:
            raise OnnxdiffError(f"The input {form['name']} is given twice. Leave one of them out.")
        if form["name"]:
            kwargs[form["name"]] = array
        else:
            args.append(array)
    return Inputs(tuple(args), kwargs)


def _draw(form: re.Match[str], random: np.random.Generator) -> np.ndarray:
    """Floats are standard normal, or uniform in a range. An integer range includes both ends."""
    shape, dtype = tuple(map(int, form["shape"].split("x"))), np.dtype(form["dtype"] or "float32")
    if dtype.kind in "biu":
        if form["low"] is None and dtype.kind != "b":
            raise ValueError("integers need a range")
        return random.integers(int(form["low"] or 0), int(form["high"] or 1), shape, dtype, endpoint=True)
    if dtype.kind != "f" and dtype.name != "bfloat16":
        raise ValueError(f"{form['dtype']} is no float, integer or bool")
    if form["low"] is None:
        return random.standard_normal(shape).astype(dtype)
    low, high = float(form["low"]), float(form["high"])
    if not low <= high:
        raise ValueError("its range is empty")
    return random.uniform(low, high, shape).astype(dtype)
