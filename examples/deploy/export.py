import numpy as np
import torch
from model import build
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from PIL import Image

random = np.random.default_rng(0)


class Samples(CalibrationDataReader):
    left = iter({"x": random.random((1, 3, 16, 16), np.float32)} for _ in range(32))

    def get_next(self):
        return next(self.left, None)


Image.fromarray(random.integers(0, 256, (16, 16, 3), np.uint8)).save("picture.png")
torch.onnx.export(build().eval(), (torch.rand(1, 3, 16, 16),), "model.onnx", input_names=["x"], dynamo=False)
unsigned = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
quantize_static("model.onnx", "model.int8.onnx", Samples(), **unsigned, nodes_to_exclude=[])
