"""Saves that resume, and what they leave on the disk."""
