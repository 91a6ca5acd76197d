"""Integer arithmetic that gives the true result or raises.

A product is worked out in 64 bits, where it may wrap around. Only if its operands are large enough
for that, it is also estimated in float64, which tells whether it did.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.integers import check_fits, find_magnitude, find_wrapped, make_overflow_error

# An estimate may leave out terms that add up to less than this.
_NEGLIGIBLE = 2**62
# With larger terms, rounding could hide that a sum has wrapped. Its terms are then too large,
# whether or not they cancel.
_LARGEST_TERMS = 2.0**80


def widen_integer(dtype: np.dtype) -> np.dtype:
    """Return the 64-bit type that holds every integer of `dtype`."""
    return dtype if dtype.itemsize == 8 else np.dtype("int64")


def narrow(x: np.ndarray, *, dtype: np.dtype, op: str, out: np.ndarray | None) -> np.ndarray:
    """Convert `x` to the integer `dtype`, which must hold its values."""
    check_fits(op, x, dtype)
    return x.astype(dtype)


def bound_terms(a: Any, b: Any) -> int:
    """Bound the product of any element of `a` and any of `b`. Each is dense or sparse."""
    first = find_magnitude(_view_values(a))
    return first * (first if b is a else find_magnitude(_view_values(b)))


def may_wrap(term: int, inner: int) -> bool:
    """Whether terms of this size must be estimated, where each result has `inner` terms in all."""
    return term * inner >= _NEGLIGIBLE


def estimate_product(
    op: str, dtype: np.dtype, a: Any, b: Any, multiply: Callable[[Any, Any], Any]
) -> Any:
    """Return the matrix product that `multiply` gives for `a` and `b` in float64."""
    is_huge = bound_terms(a, b) * a.shape[-1] > _LARGEST_TERMS
    a, b = a.astype(np.float64), b.astype(np.float64)
    if is_huge and _view_values(multiply(abs(a), abs(b))).max(initial=0) > _LARGEST_TERMS:
        raise make_overflow_error(op, dtype)
    return multiply(a, b)


def check_estimates(op: str, dtype: np.dtype, results: Any, estimates: Any) -> None:
    """Raise if 64-bit `results` have wrapped around. `estimates` may be changed."""
    if sp.issparse(results):  # The two may hold different entries.
        results, estimates = np.zeros(1, results.dtype), (estimates - results).data
    if find_wrapped(results, estimates).any():
        raise make_overflow_error(op, dtype)


def multiply_exactly(a: Any, b: Any, *, out: np.ndarray | None = None) -> Any:
    """Multiply the elements of two dense or two sparse arrays of one 64-bit integer dtype."""
    product = a * b if out is None else np.multiply(a, b, out=out)
    if may_wrap(bound_terms(a, b), 1):
        estimates = a.astype(np.float64) * b
        estimates = estimates if sp.issparse(estimates) else np.asarray(estimates)
        check_estimates("product", product.dtype, product, estimates)
    return product


def _view_values(block: Any) -> np.ndarray:
    return block.data if sp.issparse(block) else block
