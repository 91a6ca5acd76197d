"""Labels as *keys*: rows of 64-bit words that sort as the labels do."""
