"""Hold one model against ONNX Runtime and float64."""
