"""Turning files that cannot be read by region into tiles."""
