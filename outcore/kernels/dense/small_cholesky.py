"""Cholesky factors of many small matrices, where a LAPACK call for each would cost more."""

import numpy as np

from outcore.base.dtypes import LINALG, check_dtype, real_of
from outcore.base.errors import InvalidArgumentError

# Up to this size, factoring many matrices together is faster than calling LAPACK for each.
LARGEST = 64


def factor_batch(a: np.ndarray, out: np.ndarray, floors: np.ndarray | None = None) -> np.ndarray:
    """Write the lower factors of the `(batch, n, n)` stack `a` into C-contiguous `out`.

    Only the lower triangle and the diagonal's real part count. Returns an int32 for each matrix:
    0, or the first pivot, from 1, that is not finite and above its share in `floors` of the
    diagonal entry. The lower triangle of such a matrix is all NaN. This allocates room for 32
    matrices, and a few bytes for each of the batch.
    """
    from outcore.kernels.dense.small_cholesky_loops import allocate_work, make_factorer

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
    work = allocate_work(n, out.dtype)
    floors = np.zeros(n, real) if floors is None else floors
    make_factorer(out.dtype.kind == "c")(source, target, n, floors, work, info)
    if info.any():
        nan = complex(np.nan, np.nan) if out.dtype.kind == "c" else np.nan
        out[info != 0] = np.where(np.tri(n, dtype=bool), nan, 0).astype(out.dtype)
    return info
