"""Compiling loops with Numba."""
