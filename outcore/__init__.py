"""Tensor ops on data larger than memory, on one machine or a Dask cluster."""
