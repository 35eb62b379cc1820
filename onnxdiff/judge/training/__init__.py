"""Judge running statistics, gradients and optimizer steps."""
