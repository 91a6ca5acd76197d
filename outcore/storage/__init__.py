"""Files and stores: reading regions, committing tiles. Knows nothing of ops."""
