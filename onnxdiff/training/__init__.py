"""The phases after the forward pass: running statistics, gradients and optimizer steps."""
