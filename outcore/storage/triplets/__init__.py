"""Sorting and loading lists of a matrix's entries, in memory."""
