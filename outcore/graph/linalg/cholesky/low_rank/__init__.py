"""The tile low-rank factor: diagonal tiles are dense, and the others are thin products."""
