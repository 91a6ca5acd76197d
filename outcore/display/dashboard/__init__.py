"""The outcore page of the Dask dashboard."""
