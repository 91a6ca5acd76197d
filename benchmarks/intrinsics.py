"""Time each kernel that uses hand-written vectors against the best loop found in plain Numba.

    python benchmarks/intrinsics.py [name ...]

Vectors are worth their code only where the plain loop takes at least 1.1 times as long. Each
figure is the least CPU time of several interleaved rounds. Indices are unsigned throughout, as
Numba's test for negative ones would keep LLVM from vectorising the plain loops.
"""

import sys
import time
from functools import cache, partial
from unittest.mock import patch

import numba
import numpy as np
import scipy.sparse as sp
from numpy import uint64 as u

from outcore.kernels.dense.small_cholesky import factor_batch
from outcore.kernels.jit.compile import jit_helper
from outcore.kernels.jit.lanes import load, store
from outcore.kernels.reductions.column_products import ColumnProducts
from outcore.kernels.reductions.declared import PROD, SUM
from outcore.kernels.sparse import by_dense, strided
from outcore.kernels.sparse.window import Window

ROUNDS = 15
plain = numba.njit(error_model="numpy", fastmath={"contract", "reassoc"})
rng = np.random.default_rng(0)


def make_segments(elements, columns, length):
    data = rng.normal(1, 0.01, (elements // columns, columns)).astype("f")
    segments = len(data) // length
    return data, np.sort(rng.integers(0, segments, len(data), "i4")), segments


@numba.njit(inline="always")
def split(value):
    bits = np.float64(value).view(np.int64)
    field = bits >> 52 & 0x7FF
    exponent = field - 1022 if 0 < field < 0x7FF else 0
    return np.int64(bits - (exponent << 52)).view(np.float64), exponent


@plain
def multiply_rows(mantissas, exponents, data, ids):
    row = 0
    while row < len(data):
        s, a, b, c, d = u(ids[row]), u(row), u(row + 1), u(row + 2), u(row + 3)
        if row + 4 <= len(data) and ids[a] == ids[b] == ids[c] == ids[d]:
            for j in range(data.shape[1]):
                product = mantissas[s, j] * data[a, j] * data[b, j] * data[c, j] * data[d, j]
                mantissas[s, j], exponent = split(product)
                exponents[s, j] += exponent
            row += 4
        else:
            for j in range(data.shape[1]):
                mantissas[s, j], exponent = split(mantissas[s, j] * data[a, j])
                exponents[s, j] += exponent
            row += 1


def segment_rows(columns):
    data, ids, segments = make_segments(2**22, columns, 100)

    def ours():
        state = PROD.start((segments, columns), data.dtype)
        PROD.absorb_rows(state, data, ids, 0)
        return state[0]

    def rival():
        mantissas = np.full((segments, columns), 0.5)
        multiply_rows(mantissas, np.ones(mantissas.shape, int), data, ids)
        return mantissas

    return ours, rival


@plain
def reduce_runs(out, data, ids, multiplies):
    """Unlike the kernel, this lets a product overflow and does not check the ids."""
    start = 0
    while start < len(ids):
        stop = start + 1
        while stop < len(ids) and ids[u(stop)] == ids[u(start)]:
            stop += 1
        total = 1.0 if multiplies else 0.0
        for row in range(u(start), u(stop)):
            total = total * data[row] if multiplies else total + data[row]
        out[u(ids[u(start)])], start = total, stop
    return out


def column_sums(length):
    data, ids, segments = make_segments(2**21, 1, length)

    def ours():
        state = SUM.start((segments, 1), data.dtype)
        SUM.absorb_rows(state, data, ids, 0)
        return state.ravel()

    return ours, lambda: reduce_runs(np.zeros(segments), data[:, 0], ids, False)


def column_products(length):
    data, ids, segments = make_segments(2**21, 1, length)

    def ours():
        out = np.empty(segments, "f")
        products = ColumnProducts(out, 0)
        products.add(data[:, 0], ids)
        products.close()
        return out

    return ours, lambda: reduce_runs(np.ones(segments, "f"), data[:, 0], ids, True)


@plain
def scan_rows(out, data, ids):
    for row in range(len(data)):
        if row and ids[row] == ids[row - 1]:
            for j in range(data.shape[1]):
                out[0, row, j], exponent = split(out[0, u(row - 1), j] * data[row, j])
                out[1, row, j] = out[1, u(row - 1), j] + exponent
        else:
            for j in range(data.shape[1]):
                out[0, row, j], out[1, row, j] = split(data[row, j])
    return out


def running_products(columns):
    data, ids, _ = make_segments(2**17, columns, 100)
    return (
        lambda: PROD.scan(data, ids, None, reverse=False, exclusive=False),
        lambda: scan_rows(np.empty((2, *data.shape)), data, ids),
    )


@plain
def factor_groups(a, out, work):
    n, group = a.shape[1], work.shape[2]
    for first in range(0, len(a), group):
        for m in range(group):
            for i in range(n):
                for j in range(i + 1):
                    work[i, j, m] = a[u(first + m), i, j]
        for j in range(n):
            for i in range(u(j), u(n)):
                for k in range(u(0), u(j - j % 4), u(4)):
                    for m in range(group):
                        total = work[i, j, m]
                        for step in range(u(4)):
                            total -= work[i, k + step, m] * work[j, k + step, m]
                        work[i, j, m] = total
                for k in range(u(j - j % 4), u(j)):
                    for m in range(group):
                        work[i, j, m] -= work[i, k, m] * work[j, k, m]
            for m in range(group):
                work[n, 0, m] = 1 / np.sqrt(work[j, j, m])
            for i in range(u(j), u(n)):
                for m in range(group):
                    work[i, j, m] *= work[n, 0, m]
        for m in range(group):
            for i in range(n):
                for j in range(n):
                    out[u(first + m), i, j] = work[i, j, m]
    return out


def small_factors(n):
    roots = rng.normal(size=(2**19 // n**2, n, n))
    a, (out, other) = roots @ roots.mT + np.eye(n), np.empty((2, *roots.shape))

    def ours():
        factor_batch(a, out)
        return out

    return ours, lambda: factor_groups(a, other, np.zeros((n + 1, n, 32)))


@plain
def gather_rows(out, indptr, indices, data, dense):
    for row in range(len(out)):
        at, stop = indptr[row], indptr[row + 1]
        while at + 4 <= stop:
            w, x, y, z = data[at], data[at + 1], data[at + 2], data[at + 3]
            a, b, c, d = u(indices[at]), u(indices[at + 1]), u(indices[at + 2]), u(indices[at + 3])
            for j in range(out.shape[1]):
                out[row, j] += w * dense[a, j] + x * dense[b, j] + y * dense[c, j] + z * dense[d, j]
            at += 4
        for rest in range(at, stop):
            w, a = data[rest], u(indices[rest])
            for j in range(out.shape[1]):
                out[row, j] += w * dense[a, j]


@plain
def scatter_rows(out, indptr, indices, data, dense):
    for line in range(len(dense)):
        for at in range(u(indptr[line]), u(indptr[line + 1])):
            value, row = data[at], u(indices[at])
            for j in range(out.shape[1]):
                out[row, j] += value * dense[line, j]


def sparse_times_dense(form, size, density, width):
    a = sp.random_array((size, size), density=density, format=form, dtype="f", rng=rng)
    dense, loop = rng.random((size, width), "f"), gather_rows if form == "csr" else scatter_rows

    def multiply(add):
        out = np.zeros_like(dense)
        add(out)
        return out

    return (
        lambda: multiply(lambda out: by_dense.add_product(out, Window.of(a), dense)),
        lambda: multiply(lambda out: loop(out, a.indptr, a.indices, a.data, dense)),
    )


@plain
def compress_rows(matrix, indptr, indices, data):
    count = u(0)
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            if matrix[row, column] != 0:
                indices[count], data[count] = column, matrix[row, column]
                count += u(1)
        indptr[row + 1] = count


def compression(density):
    matrix = (rng.random((1024, 2048)) < density).astype("f")
    csr = np.zeros(1025, int), np.empty(matrix.size, "i4"), np.empty(matrix.size, "f")

    def ours():
        loop = strided.make_compressor(True, False)
        loop(strided.view_of(matrix), *matrix.shape, *csr, (0, 0, 0), 0)
        return csr[0].copy()

    def rival():
        compress_rows(matrix, *csr)
        return csr[0].copy()

    return ours, rival


@jit_helper
def move_plainly(zero, source, target, rows, columns, adding):
    """Stand in for `strided.move_any`, where the columns are a multiple of eight."""
    if max(source[2], target[2]) < max(source[1], target[1]):
        source, target = (source[0], source[2], source[1]), (target[0], target[2], target[1])
        rows, columns = columns, rows
    for first in range(0, columns, 8):
        for row in range(rows):
            origin = source[0] + row * source[1] + first * source[2]
            destination = target[0] + row * target[1] + first * target[2]
            for at in range(8):
                value = load(zero, origin, at * source[2])
                if adding:
                    value += load(zero, destination, at * target[2])
                store(zero, destination, at * target[2], value)


def dense_times_sparse(size, density):
    """Time the whole product, with and without vectors for transposing its panels."""
    dense = rng.random((size, 2 * size), "f")
    b = sp.random_array((2 * size, size), density=density, format="csr", dtype="f", rng=rng)
    make_usual, make_plain = by_dense._make_panel_loop, cache(by_dense._make_panel_loop.__wrapped__)

    def multiply(make_loop, move):
        out = np.zeros((size, size), "f")
        with (
            patch.object(by_dense, "_make_panel_loop", make_loop),
            patch.object(strided, "move_any", move),
        ):
            by_dense.add_product(out.T, Window.of(b).T, dense.T)
        return out

    return partial(multiply, make_usual, strided.move_any), partial(
        multiply, make_plain, move_plainly
    )


CASES = [
    (segment_rows, 4),
    (segment_rows, 32),
    (column_sums, 10),
    (column_sums, 1000),
    (column_products, 10),
    (column_products, 1000),
    (running_products, 1),
    (running_products, 32),
    (small_factors, 8),
    (small_factors, 32),
    (sparse_times_dense, "csr", 4000, 0.02, 64),
    (sparse_times_dense, "csr", 2048, 0.01, 2048),
    (sparse_times_dense, "csc", 4000, 0.02, 64),
    (compression, 0.01),
    (dense_times_sparse, 1024, 0.01),
]


def main(names):
    print(f"{'case':<44}{'vectors':>10}{'plain':>10}{'ratio':>7}")
    for case, *arguments in CASES:
        if names and case.__name__ not in names:
            continue
        contestants = case(*arguments)
        np.testing.assert_allclose(*(run() for run in contestants), rtol=1e-4, atol=1e-9)
        best = [np.inf, np.inf]
        for _ in range(ROUNDS):
            for at, run in enumerate(contestants):
                start = time.thread_time()
                run()
                best[at] = min(best[at], time.thread_time() - start)
        label = " ".join(map(str, [case.__name__, *arguments]))
        print(f"{label:<44}{best[0] * 1e3:7.2f} ms{best[1] * 1e3:7.2f} ms{best[1] / best[0]:7.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
