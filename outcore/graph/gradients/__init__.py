"""Reverse-mode differentiation, also through tensors that were stored."""
