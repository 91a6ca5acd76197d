"""Products, factorizations, solves and the parts of a matrix."""
