import numpy as np

random = np.random.default_rng(0)
np.savez(
    "batch.npz",
    image=random.standard_normal((2, 3, 16, 16)),
    boxes_0=random.random((3, 4)),
    boxes_1=random.random((1, 4)),
)
