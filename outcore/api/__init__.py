"""What users touch: the tensor, its functions, and the calls that run them."""

from outcore.api.numpy_functions import dispatch  # noqa: F401  # It lets NumPy take tensors.
