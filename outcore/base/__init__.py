"""The vocabulary that every layer shares: errors, dtypes, regions, grids and zero patterns."""
