"""Dense products that accumulate in place."""

import math

import numpy as np

from outcore.base.dtypes import LINALG
from outcore.base.regions import split
from outcore.kernels.dense import blas

# OpenBLAS packs its operands into buffers of its own, which count as the process's memory.
_PACKING_BYTES = 12 * 2**20


def packing_bytes(operand_bytes: int) -> int:
    """Return the most that BLAS allocates for operands of this size."""
    return min(_PACKING_BYTES, operand_bytes)


def _is_one_blas_call(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return dtype in LINALG and math.prod(shape[:-2]) == 1


def working_bytes(shape: tuple[int, ...], dtype: np.dtype, operand_bytes: int) -> int:
    """Return the most that `add_product` allocates for an accumulator of `shape`."""
    if _is_one_blas_call(shape, dtype):
        return packing_bytes(operand_bytes)
    return math.prod(shape) * dtype.itemsize + operand_bytes


def add_product(total: np.ndarray, a: np.ndarray, b: np.ndarray, symmetry: str | None) -> None:
    """Add `a @ b` to `total`. With a `symmetry`, only the lower triangle is sure to be updated."""
    if not _is_one_blas_call(total.shape, total.dtype):
        total += a @ b
        return
    total, a, b = (each[(0,) * (each.ndim - 2)] for each in (total, a, b))
    if symmetry:
        blas.rank_update(total, a, 1, conjugate=symmetry == "hermitian")
    elif 1 in total.shape:
        total += a @ b  # NumPy picks gemv, which does not pack the matrix.
    else:
        blas.gemm(total, a, b)


def mirror_lower(square: np.ndarray, conjugate: bool) -> None:
    """Copy the lower triangle over the upper one, in blocks that fit the cache."""
    spans = [slice(span.start, span.stop) for span in split(range(square.shape[-1]), 128)]
    for position, rows in enumerate(spans):
        for columns in spans[: position + 1]:
            image = square[..., rows, columns].mT
            above = ~np.tri(image.shape[-1], dtype=bool) if rows == columns else True
            np.copyto(square[..., columns, rows], image.conj() if conjugate else image, where=above)
