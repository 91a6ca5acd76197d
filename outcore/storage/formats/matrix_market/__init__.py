"""Matrix Market files."""
