"""Showing tensors, plans and runs: in a terminal, a notebook and the Dask dashboard."""
