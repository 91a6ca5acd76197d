"""Where a stage's tiles are kept."""
