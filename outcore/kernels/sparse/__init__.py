"""Products with a sparse operand."""
