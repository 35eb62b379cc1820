"""Judge one model against ONNX Runtime, float64 and its compiled form."""
