"""The home of `onnxdiff.capture.converter`. The name `onnxdiff.capture` itself is the function."""
