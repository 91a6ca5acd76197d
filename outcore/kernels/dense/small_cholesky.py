"""Cholesky factors of many small matrices, where a LAPACK call for each would cost more."""

import numpy as np

from outcore.base.dtypes import LINALG, check_dtype, real_of
from outcore.base.errors import InvalidArgumentError

# Up to here, one matrix a SIMD lane is faster than one LAPACK call a matrix.
LARGEST = 64


def factor_batch(a: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write the lower factors of the `(batch, n, n)` stack `a` into C-contiguous `out`.

    Only the lower triangle and the diagonal's real part count. Returns an int32 for each matrix:
    0, or the first pivot, from 1, that is not positive and finite. The lower triangle of such a
    matrix is all NaN. Allocates room for 16 matrices, and a few bytes for each of the batch.
    """
    from outcore.kernels.dense.small_cholesky_loops import factorer, working_bytes

    check_dtype("cholesky", "the output", out.dtype, LINALG)
    square = a.ndim == 3 and a.shape[1] == a.shape[2]
    if not (square and out.shape == a.shape and out.flags.c_contiguous):
        raise InvalidArgumentError(
            "cholesky: expected a stack of square matrices and a C-contiguous output like it, "
            f"got shapes {a.shape} and {out.shape}"
        )
    batch, n, _ = a.shape
    info = np.zeros(batch, np.int32)
    if not a.size:
        return info
    if not (a.flags.c_contiguous and a.flags.aligned and a.dtype == out.dtype):
        np.copyto(out, a, casting="safe")
        a = out
    real = real_of(out.dtype)
    source, target = (stack.reshape(batch, -1).view(real) for stack in (a, out))
    factorer(out.dtype)(source, target, n, working_bytes(source.shape[1], real), info)
    if info.any():
        nan = complex(np.nan, np.nan) if out.dtype.kind == "c" else np.nan
        out[info != 0] = np.where(np.tri(n, dtype=bool), nan, 0).astype(out.dtype)
    return info
