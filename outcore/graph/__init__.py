"""Immutable nodes: each op's shape rule, tile lowering, cost and gradient. No Dask."""
