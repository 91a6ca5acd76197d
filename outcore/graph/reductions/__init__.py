"""Sums, extremes and statistics over axes."""
