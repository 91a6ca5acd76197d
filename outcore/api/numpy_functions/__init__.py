"""NumPy's functions on tensors. Each module lists its own in `FUNCTIONS`."""
