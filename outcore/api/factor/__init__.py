"""`cho_factor` and `Factor`: solving, checking the accuracy, saving and opening."""
