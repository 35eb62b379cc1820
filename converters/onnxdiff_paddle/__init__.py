"""Records and exports PaddlePaddle models for onnxdiff."""

from onnxdiff_paddle.adapter import PaddleConverter

converter = PaddleConverter()

__all__ = ["converter"]
