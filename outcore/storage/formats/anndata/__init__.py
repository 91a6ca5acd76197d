"""Writing AnnData's matrices and tables."""
