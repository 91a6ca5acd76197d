"""Cholesky factorizations."""
