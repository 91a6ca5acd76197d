"""Products of single tiles that are sparse, or dense-stored and possibly full of zeros.

Every function runs on one thread, releases the GIL and leaves its operands alone. A sparse block
is a SciPy CSR or CSC array with sorted indices and no duplicates; a dense one is any 2-D view.
Operands have the result's dtype. `kernel` is "compiled" or "pydata".

Numba is imported on the first product, so planning with `working_bytes` does not pay for it.
"""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

KERNELS = ("compiled", "pydata")
_MAX_WORKSPACE = 12 * 2**20


def add_sparse_product(
    acc: np.ndarray, a: Any, b: Any, *, lower: bool = False, kernel: str = "compiled"
) -> None:
    """acc += a @ b, where a or b or both are sparse.

    Absent entries contribute nothing, even against NaN or inf. With `lower`, what acc holds
    above its diagonal afterwards is unspecified.
    """
    _check(a, b, kernel, acc)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        raise AssertionError("add_sparse_product needs a sparse operand")
    if not a.size or not b.size:
        return
    if kernel == "pydata":
        from outcore.kernels.sparse import pydata as sparse_pydata

        sparse_pydata.add_product(acc, a, b)
    else:
        from outcore.kernels.sparse import routes

        routes.add_sparse_product(acc, a, b, lower)


def add_measured_product(
    acc: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    *,
    skip_zeros_of: str | None,
    kernel: str = "compiled",
) -> None:
    """acc += a @ b for dense-stored operands, by BLAS or a sparse kernel as their densities say.

    Terms in which the operand `skip_zeros_of` ("a", "b" or None) is zero are left out. Any other
    zero gives NaN against NaN or inf.
    """
    _check(a, b, kernel, acc)
    if skip_zeros_of not in (None, "a", "b"):
        raise ValueError(f"skip_zeros_of must be None, 'a' or 'b', not {skip_zeros_of!r}")
    if a.size and b.size:
        from outcore.kernels.sparse import routes

        routes.add_measured_product(acc, a, b, skip_zeros_of, kernel)


def sparse_product(a: Any, b: Any, *, kernel: str = "compiled") -> csr_array:
    """a @ b for sparse blocks, with sorted indices, no duplicates and no stored zeros.

    The compiled kernel counts the result's entries first and allocates them once, so the result
    takes at most `bound * (itemsize + 4)` bytes and its indptr, for any bound on its entries
    (+ 8 in place of + 4 once a dimension or the count reaches 2**31). The rest of the peak does
    not depend on the result: at most 2 MiB, 16 bytes for each row of a, and 7 times the bytes of
    the operands. Wide operands reach that; CSR ones with at most 65,536 columns need only the
    2 MiB and 8 bytes for each of their rows. The pydata kernel takes up to
    `3 * bound * (itemsize + 8)` bytes for the result.
    """
    from outcore.kernels.sparse.compaction import as_rows, without_empty_columns

    _check(a, b, kernel)
    width = b.shape[1]
    if not a.nnz or not b.nnz:
        return csr_array((a.shape[0], width), dtype=a.dtype)
    a, b = as_rows(a, b)
    b, columns = without_empty_columns(b)
    if kernel == "pydata":
        from outcore.kernels.sparse import pydata as sparse_pydata

        return sparse_pydata.product(a, b, columns, width)
    from outcore.kernels.sparse import by_sparse

    return by_sparse.product(a, b, columns, width)


def working_bytes(a_bytes: int, b_bytes: int, acc_bytes: int, kernel: str = "compiled") -> int:
    """The most that an `add_*` function allocates, BLAS's own buffers and compilation aside.

    The bytes of a sparse block are those of its three buffers.
    """
    _check_kernel(kernel)
    operands = a_bytes + b_bytes
    # Small blocks: a panel pads each row of an operand, and conversions widen indices.
    compiled = min(_MAX_WORKSPACE, 2**17 + 32 * operands + 8 * acc_bytes)
    if kernel == "compiled":
        return compiled
    sparse_part = min(_MAX_WORKSPACE, 48 * acc_bytes)
    return 2 * compiled + sparse_part + 8 * operands + 2 * acc_bytes


def _check_kernel(kernel: str) -> None:
    if kernel not in KERNELS:
        raise ValueError(f"kernel must be one of {KERNELS}, not {kernel!r}")


def _check(a: Any, b: Any, kernel: str, acc: np.ndarray | None = None) -> None:
    """The loops work on raw addresses, so a mismatch would corrupt memory and not raise."""
    _check_kernel(kernel)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0] or a.dtype != b.dtype:
        raise AssertionError(f"cannot multiply {a.dtype}{a.shape} by {b.dtype}{b.shape}")
    if a.dtype.char not in "?bBhHiIlLqQfdFD" or not a.dtype.isnative:
        raise AssertionError(f"no sparse product for {a.dtype}: convert it first")
    for block in (a, b):
        if not isinstance(block, np.ndarray):
            from outcore.kernels.sparse.window import is_well_formed

            if block.format not in ("csr", "csc") or not is_well_formed(block):
                raise AssertionError(
                    "sparse blocks must be CSR or CSC, indices sorted and in range"
                )
    if acc is None:
        return
    if acc.shape != (a.shape[0], b.shape[1]) or acc.dtype != a.dtype:
        raise AssertionError(f"{a.dtype}{a.shape} @ {b.shape} into {acc.dtype}{acc.shape}")
    strided = acc.size and acc.shape[1] > 1 and acc.strides[1] != acc.itemsize
    if strided or not acc.flags.writeable:
        raise AssertionError("the accumulator must be writable, with contiguous rows")
