"""Write points.npy and temperatures.npy, from an exact solution, into the current folder."""

import numpy as np

points = np.random.default_rng(0).random((32, 2), dtype=np.float32)
x, t = points[:, :1], points[:, 1:]
np.save("points.npy", points)
np.save("temperatures.npy", np.sin(np.pi * x) * np.exp(-0.1 * np.pi**2 * t))
