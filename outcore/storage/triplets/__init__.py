"""Sorting, loading and spilling lists of a matrix's entries, for imports and exports."""
