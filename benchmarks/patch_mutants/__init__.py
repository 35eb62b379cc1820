"""The models and the faults of `patches.py`."""
