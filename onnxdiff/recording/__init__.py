"""Record one eager run of a model, export its calls to ONNX, and replay them."""
