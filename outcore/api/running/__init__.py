"""`compute`, `plan`, `save`, `submit` and `compile`."""
