"""Finding all that a user's function depends on, without calling it."""
