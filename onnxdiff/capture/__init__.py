"""Record one eager run of a model as calls, tensors and ONNX fragments."""
