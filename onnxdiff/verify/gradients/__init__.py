"""Claims about gradients, from a replay, the models' own backward pass, or captures."""
