"""Working out a dense expression only at the stored entries of a sparse matrix."""
