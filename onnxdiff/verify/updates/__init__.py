"""Claims about the optimizers' updates, from live models or captures."""
