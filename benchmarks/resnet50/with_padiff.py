"""The same comparison in PaDiff, with a tolerance that lets it run to the end."""

import sys

import padiff  # isort: skip  (it wraps the frameworks' functions as they are imported)
import model_paddle
import model_torch
import numpy as np
import paddle
import torch

x = np.load(sys.argv[1])
a, b = model_paddle.build(), model_torch.build()
a.eval()
b.eval()
options = {"atol": 1e-2, "diff_phase": "both" if "--backward" in sys.argv else "forward"}
sys.exit(not padiff.auto_diff(a, b, ({"x": paddle.to_tensor(x)}, {"x": torch.tensor(x)}), options=options))
