"""Users' own functions of blocks, and their gradients."""
