"""Converting between users' sparse arrays and the CSR buffers that kernels work on."""

import sys
from typing import Any

import numpy as np
import psutil
import scipy.sparse as sp

from outcore.base.errors import BudgetError, InvalidArgumentError, UnsupportedError
from outcore.base.integers import find_wrapped


def is_sparse(array: Any) -> bool:
    """Whether `array` is a SciPy or pydata sparse array."""
    pydata = sys.modules.get("sparse")  # Importing it is slow, and no array of it exists before.
    return sp.issparse(array) or (pydata is not None and isinstance(array, pydata.SparseArray))


def from_user(array: Any, op: str) -> sp.csr_array | None:
    """A canonical CSR view or copy of a SciPy or pydata array; None for anything else.

    A vector comes back as one row. The user's array is never modified.
    """
    if not is_sparse(array):
        return None
    is_pydata = not sp.issparse(array)
    if array.ndim not in (1, 2):
        raise UnsupportedError(f"{op}: a sparse array of shape {array.shape} is not a matrix")
    if is_pydata and array.fill_value != 0:
        raise InvalidArgumentError(
            f"{op}: the sparse array's fill value is {array.fill_value}; subtract it, so it is 0"
        )
    if array.ndim == 1:
        array = array.reshape((1, array.shape[0]))
    if is_pydata:
        array = (array if hasattr(array, "to_scipy_sparse") else array.to_coo()).to_scipy_sparse()
    if array.shape[0] > 2**24 and 4 * array.shape[0] > psutil.virtual_memory().total:
        raise BudgetError(
            f"{op}: a sparse array of shape {array.shape} needs an offset for each row, which is "
            "more memory than this machine has; leave out the empty rows"
        )
    matrix = sp.csr_array(array)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    # DIA has no duplicates, and loses its zeros.
    if matrix.dtype.kind in "iu" and matrix.nnz < array.nnz and array.format != "dia":
        _check_sums(array.tocoo(), matrix, op)
    return matrix


def _check_sums(entries: sp.coo_array, sums: sp.csr_array, op: str) -> None:
    """SciPy adds up duplicate entries in their own dtype, where they may wrap around."""
    # Both matrices are canonical and keep their explicit zeros, so their entries line up.
    estimates = sp.csr_array((entries.data.astype(np.float64), entries.coords), sums.shape)
    if (wrapped := np.flatnonzero(find_wrapped(sums.data, estimates.data))).size:
        place = [int(axis[wrapped[0]]) for axis in sums.tocoo().coords]
        raise InvalidArgumentError(
            f"{op}: {place} has duplicate entries whose sum does not fit {sums.dtype}; make the "
            "matrix from floats"
        )


def to_pydata(matrix: sp.sparray) -> Any:
    """A pydata/sparse GCXS array on the same buffers."""
    import sparse

    rows = matrix.tocsr()
    width = np.result_type(rows.indices, rows.indptr)
    buffers = (
        rows.data,
        rows.indices.astype(width, copy=False),
        rows.indptr.astype(width, copy=False),
    )
    return sparse.GCXS(buffers, shape=rows.shape, compressed_axes=(0,))
