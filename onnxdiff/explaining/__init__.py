"""Find which layers' reduced precision reproduces an output that was recorded elsewhere."""
