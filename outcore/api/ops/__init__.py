"""The lazy functions that take tensors and give tensors."""
