"""Importing a matrix whose file cannot be read by region: an exchange whose buckets are tiles."""
