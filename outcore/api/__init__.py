"""What users touch: the tensor, its functions, and the calls that run them."""
