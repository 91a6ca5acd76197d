"""Reductions and scans over segments of rows."""
