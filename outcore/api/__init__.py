"""What users touch: the tensor, its functions, and the calls that run them."""

from outcore.api import numpy_dispatch  # noqa: F401  # It lets NumPy's functions take tensors.
