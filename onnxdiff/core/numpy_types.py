"""Keep NumPy's scalar types under their own names.

Libraries for NumPy 1 run `numpy.bool = bool` on import. NumPy 2 looks that name up itself, and then calls the dtype of
a boolean array `bool8`, which it cannot read back.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def own_scalar_types() -> Iterator[None]:
    """Undo such an assignment for this block. Any other patch of NumPy may be part of the model, and stays."""
    own = {kind.__name__: kind for kind in np.sctypeDict.values() if kind.__module__ == "numpy"}
    replaced = {name: vars(np)[name] for name, kind in own.items() if vars(np).get(name, kind) is not kind}
    vars(np).update({name: own[name] for name in replaced})
    try:
        yield
    finally:
        vars(np).update(replaced)
