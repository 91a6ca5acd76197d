"""The Cholesky factor of a sparse matrix. `kernels/supernodal/cells.py` defines the terms."""
