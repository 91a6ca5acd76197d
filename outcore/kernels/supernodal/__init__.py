"""Compiled loops for sparse Cholesky factors. Importing any of them loads Numba."""
