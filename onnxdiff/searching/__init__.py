"""`onnxdiff search`: mutate real calls of a framework, and keep those that contradict themselves."""
