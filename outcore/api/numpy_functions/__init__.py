"""NumPy's functions, composed from expressions. Each module lists its own in `FUNCTIONS`."""
