"""The files and arrays that users bring and take away."""
