"""Records and exports PaddlePaddle models for onnxdiff."""

from onnxdiff_paddle._converter import PaddleConverter

converter = PaddleConverter()

__all__ = ["converter"]
