"""Inputs that are in no file: NumPy's, SciPy's and Dask's arrays."""
