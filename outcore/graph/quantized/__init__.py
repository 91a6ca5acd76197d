"""Quantizing tensors and whole models, and computing with their codes."""
