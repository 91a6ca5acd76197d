"""The compiled Cholesky loop for small matrices, with one matrix in each SIMD lane."""

from functools import cache

import numpy as np
from numba import types

from outcore.base.dtypes import real_of
from outcore.kernels.jit.batch_lanes import (
    all_positive_and_finite,
    deinterleave,
    fetch_soon,
    get,
    interleave,
    lane_count,
    put,
    splat,
    sqrt,
)
from outcore.kernels.jit.compile import Loop, reads, specialise, writes
from outcore.kernels.jit.lanes import CACHE_LINE


def working_bytes(elements: int, real: np.dtype) -> np.ndarray:
    """Rows of lanes that each fill one cache line, with a spare square at the end."""
    lanes = lane_count(real)
    memory = np.zeros((elements + lanes + 1) * lanes, real)
    skip = -memory.ctypes.data % CACHE_LINE // real.itemsize
    return memory[skip : skip - lanes].reshape(-1, lanes)


@cache
def factorer(dtype: np.dtype) -> Loop:
    """The loop over matrices flattened to real numbers. `out` may be `a` itself."""
    real = real_of(dtype)
    lanes, parts = lane_count(real), dtype.itemsize // real.itemsize
    is_complex = parts == 2

    def factor(a: np.ndarray, out: np.ndarray, n: int, work: np.ndarray, info: np.ndarray) -> None:
        batch, elements = a.shape
        pitch = n * parts
        zero, one = splat(work, 0), splat(work, 1)
        for first in range(0, batch, lanes):
            for element in range(0, elements, lanes):
                interleave(work, a, first, element, min(lanes, elements - element))
            for j in range(n):
                row_j, column = j * pitch, j * parts
                # Memory would idle during the arithmetic, so fetch a share of the next matrices.
                for line in range(row_j, row_j + pitch):
                    fetch_soon(a, first + lanes, line)
                    fetch_soon(out, first + lanes, line)
                pivot = get(work, row_j + column)
                for k in range(column):
                    entry = get(work, row_j + k)
                    pivot = pivot - entry * entry
                root = sqrt(pivot)
                inverse = one / root
                put(work, row_j + column, root)
                for k in range(column + 1, pitch):
                    put(work, row_j + k, zero)
                if not all_positive_and_finite(pivot):
                    for lane in range(min(lanes, batch - first)):
                        if not (info[first + lane] or 0 < work[row_j + column, lane] < np.inf):
                            info[first + lane] = j + 1
                for row_i in range(row_j + pitch, elements, pitch):
                    re = get(work, row_i + column)
                    if is_complex:
                        im = get(work, row_i + column + 1)
                        for k in range(0, column, 2):
                            i_re, i_im = get(work, row_i + k), get(work, row_i + k + 1)
                            j_re, j_im = get(work, row_j + k), get(work, row_j + k + 1)
                            re = re - (i_re * j_re + i_im * j_im)
                            im = im - (i_im * j_re - i_re * j_im)
                        put(work, row_i + column + 1, im * inverse)
                    else:
                        for k in range(column):
                            re = re - get(work, row_i + k) * get(work, row_j + k)
                    put(work, row_i + column, re * inverse)
            for element in range(0, elements, lanes):
                deinterleave(work, out, first, element, min(lanes, elements - element))

    arrays = reads(real, 2), writes(real, 2), types.int64, writes(real, 2)
    return specialise(factor, (dtype,), *arrays, writes(np.dtype("int32"), 1))
