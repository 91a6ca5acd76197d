"""Dense linear algebra on one tile."""
