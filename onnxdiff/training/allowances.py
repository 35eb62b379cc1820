"""Every constant by which gradients and updates are judged, with its reason. Counts are in units of roundoff."""

from collections.abc import Iterable

import numpy as np

from onnxdiff.reference import formats
from onnxdiff.reference.bounded import is_float

SCREEN = 16.0
"""Times a gradient's own and typical size. The root of the number of terms is added, up to..."""
MOST_SCREEN = 256.0
"""...this. Gradients that are further apart are looked at again in float64."""
NOISE_LEFT = 2.0**-12
"""Of the rounding noise measured in float32, the share that a float64 run may still have. It has 2^-29."""
SATURATED = 2.0**-44
"""What float64 loses of a derivative such as 1 - y², relative to the slope y/x that the values' sizes suggest."""
LOPSIDED = 64.0
"""A kernel is suspect when its rounding error is this many times the other side's."""

STEP = 2.0**-20
"""A central difference in float64 over this relative step is good to 1e-9."""
KINK = 2.0**-8
"""An element whose second difference is above this share of its first lies at a kink or a tie."""
NUDGE = 2.0**-10
"""Moves values off ties and kinks by far more than rounding could move them back."""

VISIBLE = 1e-4
"""A relative gap between whole gradients from which people start to ask."""
STRAY = 1e-3
"""The same between a model's own backward pass and its recorded calls', which differ only in the order of sums."""
FAINT = 1e-2
"""A parameter's gradient below this share of the largest may be nothing but rounding, and is measured against that."""

UPDATE = 64.0
"""Times the largest update so far: a dozen operations on each side, and moments that carry earlier steps' errors."""
BIAS_CORRECTION = 2.0
"""Times 1 / (1 - beta). Kept in float32, 1 - beta^t loses that many units."""
WEIGHT = 8.0
"""Times the weight, which decay and update each round, on both sides."""
CLIP_GUARD = 1e-6
"""torch adds this to the norm that it divides by when it clips, and Paddle does not."""
SPREAD = 64.0
"""Times the drift that a few units in the starting weights cause. It is one sample of a chaotic quantity."""


def unit_of(arrays: Iterable[np.ndarray]) -> float:
    """The coarsest unit roundoff, and at least float32's: kernels keep settings such as epsilon in float32."""
    return max(map(formats.unit_roundoff, {"float32", *(x.dtype.name for x in arrays if is_float(x.dtype))}))
