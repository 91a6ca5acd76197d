"""Taking elements at arbitrary positions along an axis."""
