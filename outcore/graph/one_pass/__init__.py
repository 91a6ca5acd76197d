"""Several products and reductions of one input, made together in one pass over its bands."""
