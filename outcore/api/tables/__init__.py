"""Tables as tensors: their columns, ids from their labels, and sparse matrices from entries."""
