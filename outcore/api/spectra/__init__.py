"""The largest singular values and eigenvalues. These iterate, and so run when called."""
