"""Element-wise ops, views, reductions and users' own functions."""
