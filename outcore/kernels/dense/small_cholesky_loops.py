"""The compiled Cholesky loop for small matrices.

It factors a group of matrices together. Row `e` of `work` holds element `e` of each of them, so
one vector instruction serves the whole group.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite.ir import IRBuilder, Value

from outcore.base.dtypes import real_of
from outcore.kernels.jit.compile import Input, Loop, Output, jit
from outcore.kernels.jit.lanes import address_of, emit_inline, load, store, zeros
from outcore.kernels.jit.vector import CACHE_LINE, I64, Vector, allocate_aligned

# A row of `work` has this many bytes, or half as many for complex matrices, which have twice the
# rows. The largest matrices then still fit the L2 cache.
_GROUP_BYTES = 2 * CACHE_LINE


def allocate_work(n: int, dtype: np.dtype) -> np.ndarray:
    """Return room for a group of matrices, and for one spare row."""
    parts = 2 if dtype.kind == "c" else 1
    rows = n * n * parts + 1
    return allocate_aligned(rows * _GROUP_BYTES // parts).view(real_of(dtype)).reshape(rows, -1)


@emit_inline
def _multiply(builder: IRBuilder, x: Vector, y: Vector) -> Vector:
    return x * y


@emit_inline
def _subtract_product(builder: IRBuilder, total: Vector, x: Value, y: Value) -> Vector:
    """Return `total - x * y`, for the rows at two addresses."""
    return total - total.load(x) * total.load(y)


@emit_inline
def _subtract_complex_product(
    builder: IRBuilder, re: Vector, im: Vector, x: Value, y: Value
) -> Any:
    """Return the components of `total - x * conj(y)`. Each imaginary row follows its real row."""
    skips = 0, _GROUP_BYTES // 2
    a, b, c, d = (re.load(builder.add(at, I64(skip))) for at in (x, y) for skip in skips)
    return re - (a * c + b * d), im - (b * c - a * d)


@cache
def make_factorer(is_complex: bool) -> Loop:
    """Return the loop over matrices flattened to real numbers. `out` may be `a` itself."""
    parts = 2 if is_complex else 1
    step = _GROUP_BYTES // parts

    def factor(a: Input, out: Output, n: int, floors: Input, work: Output, info: Output) -> None:
        # Unsigned indices spare Numba's test for negative ones, which would stop vectorisation.
        unsigned, pitch, group, elements = np.uint64, n * parts, work.shape[1], a.shape[1]
        row, start, inverse = zeros(a.dtype.type(0), step), address_of(work), unsigned(elements)
        for first in range(0, len(a), group):
            count = min(group, len(a) - first)
            # The upper triangle is never copied, so it keeps the zeros that `work` starts with.
            for m in range(count):
                for i in range(n):
                    for e in range(unsigned(i * pitch), unsigned(i * (pitch + parts) + 1)):
                        work[e, m] = a[unsigned(first + m), e]
            for j in range(n):
                row_j, known = start + j * pitch * step, j * parts * step
                # L[j, j] = sqrt(A[j, j] - L[j, :j] @ conj(L[j, :j]))
                pivot, diagonal = load(row, row_j, known), unsigned(j * (pitch + parts))
                for k in range(0, known, step):
                    pivot = _subtract_product(pivot, row_j + k, row_j + k)
                for m in range(group):
                    work[inverse, m] = floors[j] * work[diagonal, m]
                store(row, row_j, known, pivot)
                for m in range(count):
                    if not work[inverse, m] < work[diagonal, m] < np.inf and not info[first + m]:
                        info[first + m] = j + 1
                for m in range(group):
                    work[diagonal, m] = root = np.sqrt(work[diagonal, m])
                    work[inverse, m] = a.dtype.type(1) / root
                # L[i, j] = (A[i, j] - L[i, :j] @ conj(L[j, :j])) / L[j, j]
                scale = load(row, start, elements * step)
                for i in range(j + 1, n):
                    row_i = start + i * pitch * step
                    re = load(row, row_i, known)
                    if is_complex:
                        im = load(row, row_i, known + step)
                        for k in range(0, known, 2 * step):
                            re, im = _subtract_complex_product(re, im, row_i + k, row_j + k)
                        store(row, row_i, known + step, _multiply(im, scale))
                    else:
                        for k in range(0, known, step):
                            re = _subtract_product(re, row_i + k, row_j + k)
                    store(row, row_i, known, _multiply(re, scale))
            for m in range(count):
                for e in range(elements):
                    out[unsigned(first + m), e] = work[e, m]

    return jit(factor)
