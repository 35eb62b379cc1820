"""The third opinion: fragments evaluated in ONNX Runtime and in float64, with error bounds."""
