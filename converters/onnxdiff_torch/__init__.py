"""The PyTorch converter."""

from onnxdiff_torch.adapter import TorchConverter

converter = TorchConverter()

__all__ = ["converter"]
