"""A `.pt2` archive as a live model. Loading one can unpickle, so it is code, as a model file is."""

from pathlib import Path

import torch

from onnxdiff.converter import OnnxdiffError, short_reason


def load_archive(path: Path) -> torch.nn.Module:
    """The exported program, with its layers' paths. It keeps the mode that it was exported in."""
    try:
        program = torch.export.load(path)
    except Exception as error:
        raise OnnxdiffError(
            f"torch {torch.__version__} cannot load {path}: {short_reason(error)}. "
            "Name a file that torch.export.save wrote, with this release of torch or an earlier one."
        ) from error
    # `program.module()` has no layers to name a call by, and raises in `train()` and `eval()`.
    return torch.export.unflatten(program)
