"""Products of single tiles that are sparse, or dense-stored and possibly full of zeros.

Every function runs on one thread, releases the GIL and leaves its operands alone. A sparse block
is a SciPy CSR or CSC array with sorted indices and no duplicates; a dense one is any 2-D view.
Operands have the result's dtype. `kernel` is "compiled" or "pydata".

Numba is imported on the first product, so planning with `working_bytes` does not pay for it.
"""

from typing import Any

import numpy as np
from scipy.sparse import csc_array, csr_array

KERNELS = ("compiled", "pydata")
_MAX_WORKING_BYTES = 12 * 2**20
_ALWAYS_AFFORDABLE = 2**16  # An array with an element for each index is cheap up to this length.


def add_sparse_product(
    acc: np.ndarray,
    a: Any,
    b: Any,
    *,
    lower: bool = False,
    overwrite: bool = False,
    checks: bool = True,
    kernel: str = "compiled",
) -> None:
    """Add `a @ b` to `acc`, where one operand or both are sparse.

    Absent entries contribute nothing, even against NaN or inf. With `lower`, what acc holds
    above its diagonal afterwards is unspecified. With `overwrite`, acc is taken to be zero whatever
    it holds, which spares CSR x dense a pass over it. Without `checks`, the caller vouches that the
    indices are sorted and in range.
    """
    _check(a, b, kernel, acc, checks)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        raise AssertionError("add_sparse_product needs a sparse operand")
    if a.size and b.size and kernel == "compiled":
        from outcore.kernels.sparse import routes

        routes.add_sparse_product(acc, a, b, lower, overwrite)
        return
    if overwrite:
        acc[...] = 0
    if a.size and b.size:
        from outcore.kernels.sparse import pydata

        is_mixed = isinstance(a, np.ndarray) or isinstance(b, np.ndarray)
        pydata.add_product(acc, *((a, b) if is_mixed else _convert_to_csr(a, b)))


def add_measured_product(
    acc: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    *,
    skip_zeros_of: str | None,
    kernel: str = "compiled",
) -> None:
    """Add `a @ b` to `acc` for dense-stored operands. Their densities pick BLAS or a sparse loop.

    Terms in which the operand `skip_zeros_of` ("a", "b" or None) is zero are left out. Any other
    zero gives NaN against NaN or inf.
    """
    _check(a, b, kernel, acc)
    if skip_zeros_of not in (None, "a", "b"):
        raise ValueError(f"skip_zeros_of must be None, 'a' or 'b', not {skip_zeros_of!r}")
    if a.size and b.size:
        from outcore.kernels.sparse import routes

        routes.add_measured_product(acc, a, b, skip_zeros_of, kernel)


def sparse_product(a: Any, b: Any, *, room: int = 0, kernel: str = "compiled") -> csr_array:
    """Return `a @ b` for sparse blocks, with sorted indices, no duplicates and no stored zeros.

    The compiled kernel counts the result's entries first and allocates them once, so the result
    takes at most `bound * (itemsize + 4)` bytes and its indptr, for any bound on its entries
    (+ 8 in place of + 4 once a dimension or the count reaches 2**31). The rest of the peak does
    not depend on the result: at most 2 MiB, 16 bytes for each row of a, and 7 times the bytes of
    the operands. Wide operands reach that; CSR ones with at most 65,536 columns need only the
    2 MiB and 8 bytes for each of their rows. The pydata kernel takes up to
    `3 * bound * (itemsize + 8)` bytes for the result.

    If the caller has `room` for an entry for each term, or for full rows, counting is skipped.
    """
    _check(a, b, kernel)
    width = b.shape[1]
    if not a.nnz or not b.nnz:
        return csr_array((a.shape[0], width), dtype=a.dtype)
    a, b = _convert_to_csr(a, b)
    b, columns = _drop_empty_columns(b)
    if kernel == "pydata":
        from outcore.kernels.sparse import pydata

        return pydata.multiply(a, b, columns, width)
    from outcore.kernels.sparse import by_sparse

    return by_sparse.multiply(a, b, columns, width, room)


def is_thin(vectors: int, dtype: np.dtype) -> bool:
    """Whether a sparse block is never made dense to multiply it by so few vectors."""
    return vectors <= (4 if dtype.kind == "c" else 16)


def working_bytes(
    a_bytes: int, b_bytes: int, acc_bytes: int, kernel: str = "compiled", thin: bool = False
) -> int:
    """Return the most that an `add_*` function allocates, apart from BLAS and the compiler.

    The bytes of a sparse block are those of its three buffers. `thin` says that just one operand
    is sparse, and that `is_thin` holds for the other.
    """
    _check_kernel(kernel)
    operands = a_bytes + b_bytes
    # Even small blocks need room, as panels pad their rows and conversions widen their indices.
    compiled = min(_MAX_WORKING_BYTES, 2**17 + 32 * operands + 8 * acc_bytes)
    if kernel == "compiled":
        return min(compiled, 2**21) if thin else compiled
    sparse_part = min(_MAX_WORKING_BYTES, 48 * acc_bytes)
    return 2 * compiled + sparse_part + 8 * operands + 2 * acc_bytes


def _convert_to_csr(a: Any, b: Any) -> tuple[csr_array, csr_array]:
    """Return CSR operands with the same product, allocating nothing for unused inner indices."""
    if a.format == "csr" and b.format == "csc" and _is_mostly_unused(a.shape[1], a.nnz + b.nnz):
        used = np.union1d(a.indices, b.indices)
        a = csr_array(_renumber(a, used), shape=(a.shape[0], len(used)))
        b = csc_array(_renumber(b, used), shape=(len(used), b.shape[1]))
    return a.tocsr(), b.tocsr()


def _drop_empty_columns(block: csr_array) -> tuple[csr_array, np.ndarray | None]:
    """Return the block and the columns that it kept, or None if too few are empty to matter."""
    if not _is_mostly_unused(block.shape[1], block.nnz):
        return block, None
    used, ranks = np.unique(block.indices, return_inverse=True)
    return csr_array((block.data, ranks, block.indptr), shape=(block.shape[0], len(used))), used


def _is_mostly_unused(length: int, entries: int) -> bool:
    return length > max(_ALWAYS_AFFORDABLE, 2 * entries)


def _renumber(block: Any, used: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return block.data, used.searchsorted(block.indices), block.indptr


def _check_kernel(kernel: str) -> None:
    if kernel not in KERNELS:
        raise ValueError(f"kernel must be one of {KERNELS}, not {kernel!r}")


def _check(
    a: Any, b: Any, kernel: str, acc: np.ndarray | None = None, indices: bool = True
) -> None:
    """The loops work on raw addresses, so a mismatch would corrupt memory and not raise."""
    _check_kernel(kernel)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0] or a.dtype != b.dtype:
        raise AssertionError(f"cannot multiply {a.dtype}{a.shape} by {b.dtype}{b.shape}")
    if a.dtype.char not in "?bBhHiIlLqQfdFD" or not a.dtype.isnative:
        raise AssertionError(f"no sparse product for {a.dtype}: convert it first")
    for block in (a, b):
        if not isinstance(block, np.ndarray):
            from outcore.kernels.sparse.window import is_well_formed

            if block.format not in ("csr", "csc") or (indices and not is_well_formed(block)):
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
