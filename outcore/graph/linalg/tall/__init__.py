"""QR and least squares for matrices of many rows, by a tree of Householder factorizations."""
