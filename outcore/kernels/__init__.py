"""Arithmetic on single tiles. Knows nothing of Dask, stores or graphs."""
