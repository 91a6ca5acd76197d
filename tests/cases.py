"""Every op, with inputs of any size `n` and a NumPy or SciPy reference, for the contract suite."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.linalg
import scipy.sparse as sp

import outcore as oc
from helpers import dense, positive_definite, random


class Case(NamedTuple):
    inputs: Callable  # (rng, n) -> arrays
    op: Callable
    reference: Callable  # gets the inputs dense
    tolerance: float = 1e-9  # relative to the largest element


def matrices(*shapes, dtype="float64"):
    return lambda rng, n: [random(rng, shape(n), dtype) for shape in shapes]


def square(n):
    return n, n


def tall(n):
    return n + 5, n


def wide(n):
    return n, n + 3


def thin(n):
    return n, 3


def thin_tall(n):
    return n + 5, 3


def vector(n):
    return (n,)


def spd(dtype="float64", batch=()):
    return lambda rng, n: [positive_definite(rng, n, dtype, batch)]


def small_matrices(rng, n):
    return [positive_definite(rng, 4, batch=(n * n // 16,))]


def triangle_and(rhs, dtype="float64"):
    def inputs(rng, n):
        factor = np.linalg.cholesky(positive_definite(rng, n, dtype))
        return [factor, random(rng, rhs(n), dtype)]

    return inputs


def scattered(rng, shape, density):
    return sp.random_array(shape, density=density, format="csr", rng=rng)


def sparse_and(*shapes, density=0.1):
    return lambda rng, n: [scattered(rng, tall(n), density), *matrices(*shapes)(rng, n)]


def two_sparse(rng, n):
    return [scattered(rng, (2 * n, 2 * n), 1.5 / n), scattered(rng, (2 * n, 2 * n), 1.5 / n)]


def banded(rng, n):
    width = max(2, n // 8)
    bands = [np.full(2 * n - abs(k), 4.5 if k == 0 else -1.0) for k in (-width, -1, 0, 1, width)]
    return [sp.diags_array(bands, offsets=(-width, -1, 0, 1, width), format="csr")]


def mesh_and(*shapes):
    def inputs(rng, n):
        (a,), order = banded(rng, n), rng.permutation(2 * n)
        return [a[order][:, order], *matrices(*shapes)(rng, 2 * n)]

    return inputs


def mostly_zero(rng, n):
    a, b = random(rng, tall(n), "float32"), random(rng, wide(n), "float32")
    return [a * (rng.random(a.shape) < 0.03), b]


def segmented(width=5, ordered=True):
    def inputs(rng, n):
        rows = n * n // width
        ids = rng.integers(0, rows // 3, rows) // 7 * 5  # long runs, and gaps
        ids[: rows // 3] = ids[0]
        return [1 + random(rng, (rows, width)) / n, np.sort(ids) if ordered else ids]

    return inputs


def by_segment(ufunc, empty, count=None):
    def reference(data, ids):
        result = np.full((count(ids) if count else ids.max() + 1, *data.shape[1:]), float(empty))
        order = np.argsort(ids, kind="stable")
        found, starts = np.unique(ids[order], return_index=True)
        result[found] = ufunc.reduceat(data[order], starts)
        return result

    return reference


def segment_mean(data, ids):
    return by_segment(np.add, 0)(data, ids) / np.maximum(1, np.bincount(ids))[:, None]


def running(function, step=1):
    def reference(data, ids):
        runs = np.split(data, np.flatnonzero(np.diff(ids)) + 1)
        return np.concatenate([function(run[::step], 0)[::step] for run in runs])

    return reference


def codes(rng, n):
    return [rng.integers(0, 256, shape, dtype="uint8") for shape in ((2 * n, 2 * n), (2 * n, 1))]


def quantized_product(x, y):
    return oc.quantized_mul(oc.QuantizedTensor(x, -1, 254), oc.QuantizedTensor(y, 0, 1)).codes


def quantized_round_trip(a, b):
    return oc.dequantize(oc.requantize(oc.quantize(a) * oc.quantize(b)))


def signed_codes(*shapes):
    return lambda rng, n: [rng.integers(-127, 128, shape(n), "int8") for shape in shapes]


def large_integers(*shapes):
    """A bound on the sums of their products does not fit 64 bits, and the sums themselves do."""
    return lambda rng, n: [rng.integers(-(2**27), 2**27, shape(n)) for shape in shapes]


def count_to(largest, x):
    return (x * largest).astype("int64")


def sparse_counts(a, b):
    return (sp.csr_array(count_to(2**28, a)) @ sp.csr_array(count_to(2**28, b)).T).toarray()


def whole_numbers(codes, **grouping):
    return oc.QuantizedTensor(codes, -127, 127, "SCALED", True, **grouping)


def kernel(a, b):
    return np.exp(-((a[:, None] - b) ** 2).sum(-1))


def gradient_of(function):
    return lambda x, *others: oc.grad(function(x, *others), [x])[0]


def kernel_matrix(rng, n):
    """The last rows have no structure, so there are thin tiles and dense ones."""
    points, noise = np.sort(rng.random(n)), positive_definite(rng, n // 2)
    a = np.exp(-9 * (points[:, None] - points) ** 2) + np.eye(n)
    a[-len(noise) :, -len(noise) :] += noise + np.eye(len(noise))
    return [a, random(rng, (n, 3))]


def cholesky_gradient(a):
    factor = np.linalg.cholesky(a)
    half = np.tril(factor.T @ np.tril(np.ones_like(a)))
    inverse = np.linalg.inv(factor)
    both = inverse.T @ (half - np.diag(np.diag(half)) / 2) @ inverse
    return (both + both.T) / 2


def same(inputs, function, tolerance=1e-9):
    """A case that is written alike for tensors and for NumPy."""
    return Case(inputs, function, function, tolerance)


CASES = {
    "copy": same(matrices(tall), lambda a: a),
    "elementwise": same(matrices(tall, vector), lambda a, v: np.exp(a / 4) * v - abs(a) ** 1.5),
    "cast": same(matrices(tall), lambda a: (10 * a).astype("int16").astype("float32")),
    "where": same(matrices(tall, vector), lambda a, v: np.where(a > v, np.clip(a, -1, 1), 0)),
    "transpose": same(matrices(square), lambda a: a + a.T),
    "slice": same(matrices(tall), lambda a: a[2:-1:2, None, ::-1]),
    "wide_step": same(matrices(tall), lambda a: a[::9, 1::5]),
    "reshape": same(matrices(lambda n: (n, 6, n // 4)), lambda a: a.reshape(3, -1, 2)),
    "concatenate": same(matrices(tall, square), lambda a, b: np.concatenate([a, b, -a])),
    "sum": same(matrices(tall), lambda a: a.sum()),
    "sum_rows": same(matrices(tall), lambda a: a.sum(0)),
    "prod": same(matrices(tall), lambda a: (1 + a / 100).prod(1, keepdims=True)),
    "max": same(matrices(lambda n: (n, 3, n // 2)), lambda a: a.max((0, 2))),
    "standardize": same(matrices(tall), lambda a: (a - a.mean(0)) / a.std(0)),
    "shared_pass": same(matrices(tall), lambda a: a.std(0) + a.max(0) * (a > 0).sum(0)),
    "split_mean": same(
        matrices(lambda n: (n // 4 * 4, n)), lambda a: a.reshape(-1, 4, a.shape[1]).mean(0)
    ),
    "tril": same(matrices(wide), lambda a: np.tril(a, -2) + 2 * np.triu(a, 1)),
    "diagonal": same(matrices(wide), lambda a: np.diagonal(a, 1)),
    "add_diagonal": Case(matrices(square, vector), oc.add_diagonal, lambda a, v: a + np.diag(v)),
    "matmul": same(matrices(tall, wide), lambda a, b: a @ b),
    "streamed_product": same(
        matrices(lambda n: (n, 3), lambda n: (3, n + 9), lambda n: (n, n + 9)),
        lambda w, h, x: ((x - w @ h) ** 2).sum(1),
    ),
    "streamed_gram": same(matrices(lambda n: (n, 3)), lambda a: np.triu(a @ a.T, 1).max(1)),
    "streamed_solve": Case(
        triangle_and(wide),
        lambda t, b: (oc.solve_triangular(t, b) ** 2).sum(0),
        lambda t, b: (np.linalg.solve(t, b) ** 2).sum(0),
    ),
    "matmul_vector": same(matrices(tall, vector), lambda a, v: a @ v),
    "matmul_long": same(matrices(lambda n: (n * n // 6, 6)), lambda a: a.T @ (a + 1)),
    "matmul_batch": same(matrices(lambda n: (n * n // 20, 4, 5), lambda n: (5, 3)), np.matmul),
    "gram_complex": same(matrices(tall, dtype="complex128"), lambda a: a.conj().T @ a),
    "sparse_matmul": Case(
        mostly_zero, lambda a, b: oc.sparse_matmul(a, b, a_is_sparse=True), np.matmul, 1e-5
    ),
    "sparse_dense": same(sparse_and(lambda n: (n, n // 3)), lambda x, w: x @ w),
    "dense_sparse": same(sparse_and(lambda n: (n // 3, n + 5)), lambda x, w: w @ x),
    "sparse_transposed": same(sparse_and(lambda n: (n + 5,)), lambda x, v: x.T @ v),
    "sparse_gram": same(sparse_and(density=0.3), lambda x: x.T @ x),
    "sparse_sparse": same(two_sparse, lambda a, b: a @ b.T),
    "sparse_add": same(two_sparse, lambda a, b: a - 2 * b.T),
    "sparse_scale": same(sparse_and(vector), lambda x, v: np.log1p(x * abs(v))[3:, ::2]),
    "sparse_sum": same(sparse_and(), lambda x: x.sum(0) + x.mean(1)[5:]),
    "sparse_diagonal": Case(
        banded, lambda a: oc.add_diagonal(a, 2.0), lambda a: a + 2 * np.eye(len(a))
    ),
    "sparse_statistics": same(sparse_and(), lambda x: x.var(0) + x.max(0) + x.min(1)[5:]),
    "sparse_trace": same(sparse_and(density=0.5), lambda x: np.diagonal(x, -1) + np.trace(x)),
    "sparse_segment_max": Case(
        lambda rng, n: [scattered(rng, tall(n), 0.1), np.arange(n + 5) // 9],
        oc.segment_max,
        by_segment(np.maximum, 0),
    ),
    "norm": same(matrices(tall), lambda a: np.linalg.norm(a, axis=0)),
    "scaled_std": Case(
        matrices(tall), lambda a: (a * 2.0**600).std(1) / 2.0**600, lambda a: a.std(1)
    ),
    "sparse_norm": same(sparse_and(), lambda x: np.linalg.norm(x, axis=1)),
    "integer_sum": same(large_integers(tall), lambda a: (a << 20).sum(0), 0),
    "integer_cumsum": same(large_integers(tall), lambda a: np.cumsum(a, 0), 0),
    "row_cumsum": same(matrices(tall), lambda a: np.cumsum(a, 1)),
    "transposed_chain": same(matrices(tall), lambda a: (abs(a.T - 1) ** 2).var(1)),
    "integer_matmul": same(large_integers(tall, lambda n: (n, 9)), np.matmul, 0),
    "integer_gram": same(matrices(tall), lambda a: (x := a.astype("int16")).T @ x, 0),
    "integer_sparse_sparse": Case(
        two_sparse, lambda a, b: count_to(2**28, a) @ count_to(2**28, b).T, sparse_counts, 0
    ),
    "sparse_where": same(two_sparse, lambda a, b: np.where(a > 0.5, b.T + a, 0) + np.hypot(a, b)),
    "sample": same(sparse_and(tall, density=0.004), lambda x, a: x * np.sin(a + x)),
    "sampled_product": same(
        sparse_and(thin_tall, thin, density=0.03), lambda x, u, v: x * (u @ v.T)
    ),
    "sampled_deep": same(
        sparse_and(lambda n: (n + 5, n // 3), lambda n: (n // 3, n), density=0.3),
        lambda x, w, h: x.T * (w @ h).T,
    ),
    "sampled_sparse": same(
        lambda rng, n: [scattered(rng, square(n), density) for density in (0.01, 0.2)],
        lambda s, x: s * (x @ (x.T + np.ones(x.shape))),
    ),
    "sampled_pairwise": Case(
        sparse_and(thin_tall, thin, density=0.01),
        lambda x, u, v: x * oc.pairwise(kernel, u, v),
        lambda x, u, v: x * kernel(u, v),
    ),
    "grad_sampled_product": Case(
        sparse_and(thin_tall, thin, density=0.03),
        lambda x, u, v: oc.grad((((x != 0) * (u @ v.T) - x) ** 2).sum(), [v])[0],
        lambda x, u, v: 2 * ((x != 0) * (u @ v.T) - x).T @ u,
    ),
    "grad_sampled_pairwise": Case(
        sparse_and(thin_tall, thin, density=0.004),
        lambda x, u, v: oc.grad((x * oc.pairwise(kernel, u, v)).sum(), [v])[0],
        lambda x, u, v: 2 * np.einsum("ij,ijk->jk", x * kernel(u, v), u[:, None] - v),
    ),
    "tosparse": Case(
        matrices(tall), lambda a: oc.where(a > 2, a, 0).tosparse(), lambda a: a * (a > 2)
    ),
    "todense": Case(sparse_and(), lambda x: x.T.todense() + 1, lambda x: x.T + 1),
    "cholesky": Case(spd(), oc.cholesky, np.linalg.cholesky),
    "cholesky_complex": Case(spd("complex64"), oc.cholesky, np.linalg.cholesky, 1e-4),
    "cholesky_raw": Case(
        spd(batch=(2,)), lambda a: oc.raw_ops.Cholesky(input=a), np.linalg.cholesky
    ),
    "cholesky_batch": Case(small_matrices, oc.cholesky, np.linalg.cholesky),
    "cholesky_banded": Case(banded, oc.cholesky, np.linalg.cholesky),
    "logdet": Case(spd(), lambda a: oc.logdet(oc.cholesky(a)), lambda a: np.linalg.slogdet(a)[1]),
    "solve": Case(triangle_and(wide), oc.solve_triangular, np.linalg.solve),
    "solve_vector": Case(triangle_and(vector), oc.solve_triangular, np.linalg.solve),
    "solve_adjoint": Case(
        triangle_and(vector, "complex128"),
        lambda t, b: oc.solve_triangular(t, b, adjoint=True),
        lambda t, b: np.linalg.solve(t.conj().T, b),
    ),
    "cho_solve": Case(
        triangle_and(lambda n: (n, 3)),
        oc.cho_solve,
        lambda t, b: scipy.linalg.cho_solve((t, True), b),
    ),
    "cho_inverse": Case(spd(), lambda a: oc.cho_inverse(oc.cholesky(a)), np.linalg.inv),
    "pairwise": Case(
        matrices(lambda n: (n, 2)),
        lambda x: oc.cholesky(oc.add_diagonal(oc.pairwise(kernel, x), 1)),
        lambda x: np.linalg.cholesky(kernel(x, x) + np.eye(len(x))),
    ),
    "map_blocks": Case(matrices(tall), lambda a: oc.map_blocks(np.sort, a, whole_axes=1), np.sort),
    "map_blocks_shape": Case(
        matrices(tall),
        lambda a: oc.map_blocks(lambda b: np.median(b, 1), a, whole_axes=1, shape=len(a)),
        lambda a: np.median(a, 1),
    ),
    "segment_prod": Case(segmented(), oc.segment_prod, by_segment(np.multiply, 1)),
    "segment_prod_1d": Case(segmented(1), oc.segment_prod, by_segment(np.multiply, 1)),
    "segment_sum": Case(segmented(), oc.segment_sum, by_segment(np.add, 0)),
    "segment_mean": Case(segmented(), oc.segment_mean, segment_mean),
    "segment_min": Case(segmented(), oc.segment_min, by_segment(np.minimum, 0)),
    "segment_max": Case(segmented(), oc.segment_max, by_segment(np.maximum, 0)),
    "unsorted_prod": Case(
        segmented(ordered=False),
        lambda data, ids: oc.unsorted_segment_prod(data, ids, len(ids) // 3),
        by_segment(np.multiply, 1, lambda ids: len(ids) // 3),
    ),
    "unsorted_sum": Case(
        segmented(ordered=False),
        lambda data, ids: oc.unsorted_segment_sum(data, ids, len(ids) // 3),
        by_segment(np.add, 0, lambda ids: len(ids) // 3),
    ),
    "cumprod": Case(segmented(), oc.segment_cumprod, running(np.cumprod)),
    "cumsum_reverse": Case(
        segmented(),
        lambda data, ids: oc.segment_cumsum(data, ids, reverse=True),
        running(np.cumsum, -1),
    ),
    "quantized_mul": Case(codes, quantized_product, lambda x, y: (x.astype("int32") - 1) * y, 0),
    "quantized_chain": Case(
        matrices(tall, vector, dtype="float32"), quantized_round_trip, np.multiply, 0.03
    ),
    "quantize_blocks": Case(
        matrices(tall, dtype="float32"),
        lambda a: oc.dequantize(oc.quantize(a, axis=1, block_size=16, dtype="int8")),
        lambda a: a,
        0.004,
    ),
    "quantized_matmul": Case(
        signed_codes(tall, wide),
        lambda a, b: oc.quantized_matmul(whole_numbers(a), whole_numbers(b, axis=1)).codes,
        lambda a, b: (a.astype(float) @ b).astype("int32"),
        0,
    ),
    "weights_matmul": Case(
        signed_codes(tall, wide),
        lambda a, b: oc.quantized_matmul(a, whole_numbers(b, axis=0, block_size=8)),
        lambda a, b: a.astype("float32") @ b,
        1e-6,
    ),
    "weights_matvec": Case(
        signed_codes(lambda n: (5, n), tall),
        lambda a, b: oc.quantized_matmul(a, whole_numbers(b, axis=0).T),
        lambda a, b: a.astype("float32") @ b.T,
        1e-6,
    ),
    "grad_logdet": Case(spd(), gradient_of(lambda a: oc.logdet(oc.cholesky(a))), np.linalg.inv),
    "grad_cholesky": Case(spd(), gradient_of(oc.cholesky), cholesky_gradient),
    "grad_segment_prod": Case(
        segmented(),
        gradient_of(oc.segment_prod),
        lambda data, ids: by_segment(np.multiply, 1)(data, ids)[ids] / data,
    ),
    "grad_relu_layer": Case(
        matrices(tall, wide),
        gradient_of(lambda a, b: oc.relu(oc.sparse_matmul(a, b))),
        lambda a, b: (a @ b > 0) @ b.T,
    ),
}
# Some of these need a mesh as their input.
FACTOR_CASES = {
    "cho_factor_solve": Case(
        mesh_and(lambda size: (size, 3)), lambda a, b: oc.cho_factor(a).solve(b), np.linalg.solve
    ),
    "cho_factor_streamed": Case(
        mesh_and(square),
        lambda a, b: oc.cho_factor(a).solve(b).max(0),
        lambda a, b: np.linalg.solve(a, b).max(0),
    ),
    "low_rank_streamed": Case(
        kernel_matrix,
        lambda a, b: (oc.cho_factor(a, tolerance=1e-11).solve(b @ b.T) ** 2).sum(0),
        lambda a, b: (np.linalg.solve(a, b @ b.T) ** 2).sum(0),
    ),
    "cho_factor_lower": Case(
        banded, lambda a: oc.cho_factor(a, "natural").lower, np.linalg.cholesky
    ),
    "cho_factor_variances": Case(
        mesh_and(),
        lambda a: oc.cho_factor(a).inverse_diagonal(),
        lambda a: np.linalg.inv(a).diagonal(),
    ),
    "low_rank_solve": Case(
        kernel_matrix, lambda a, b: oc.cho_factor(a, tolerance=1e-11).solve(b), np.linalg.solve
    ),
    "low_rank_lower": Case(
        kernel_matrix,
        lambda a, b: oc.cho_factor(a, tolerance=1e-11).lower,
        lambda a, b: np.linalg.cholesky(a),
    ),
    "low_rank_variances": Case(
        kernel_matrix,
        lambda a, b: oc.cho_factor(a, tolerance=1e-11).inverse_diagonal(),
        lambda a, b: np.linalg.inv(a).diagonal(),
    ),
    "pairwise_gradient": Case(
        matrices(lambda n: (n, 2), square),
        lambda x, g: oc.grad(oc.pairwise(lambda a, b: np.sin(a @ b.T), x), [x], g)[0],
        lambda x, g: ((g + g.T) * np.cos(x @ x.T)) @ x,
    ),
}


def shuffled(size):
    return np.random.default_rng(0).permutation(size)


def halved(size):
    return np.random.default_rng(0).random(size) < 0.5


def with_gaps(rng, n):
    a = random(rng, tall(n))
    return [np.where(a > 1, np.nan, a)]


def regression(rng, n):
    return [random(rng, (n * n // 12, 9)), random(rng, (n * n // 12, 2))]


def orthonormal_factor(x, y):
    q, r = np.linalg.qr(x)
    return q * np.sign(r.diagonal())


ANALYSIS_CASES = {
    "select": same(matrices(tall), lambda a: a[np.ix_(*map(halved, a.shape))]),
    "shuffle": same(matrices(lambda n: (n * n // 6, 6)), lambda a: a[shuffled(len(a))]),
    "select_product": same(matrices(tall), lambda a: (a @ a.T)[shuffled(len(a))[:9], 3:]),
    "nonzero": same(sparse_and(density=0.3), lambda x: np.nonzero(x.T > 0.2)[1], 0),
    "sparse_select": same(sparse_and(), lambda x: x[np.ix_(*map(halved, x.shape))]),
    "sparse_shuffle": same(sparse_and(density=0.3), lambda x: x[shuffled(x.shape[0])]),
    "by_group": same(
        with_gaps,
        lambda a: np.stack([np.nanstd(a[shuffled(len(a)) % 3 == n], 0) for n in range(3)]),
    ),
    "missing": same(with_gaps, lambda a: np.nanstd(a, 0) + np.nanargmax(a, 0)),
    "topk": Case(matrices(tall), lambda a: oc.topk(a, 5, 0)[1], lambda a: np.argsort(-a, 0)[:5], 0),
    "sparse_topk": Case(
        sparse_and(), lambda x: oc.topk(x, 9)[1], lambda x: np.argsort(-x, stable=True)[:, :9], 0
    ),
    "grad_topk": Case(
        matrices(tall),
        gradient_of(lambda a: oc.topk(a, 3, largest=False)[0] ** 2),
        lambda a: 2 * a * (a <= np.sort(a)[:, 2:3]),
    ),
    "qr": Case(regression, lambda x, y: oc.qr(x)[0], orthonormal_factor),
    "lstsq": Case(regression, oc.lstsq, lambda x, y: np.linalg.lstsq(x, y)[0]),
    "one_pass": same(
        matrices(lambda n: (n * n // 24, 24), lambda n: (24, 2)),
        lambda x, w: (x.T @ np.tanh(z := x @ w)).sum(0) * x.max(1, keepdims=True) + z.var(),
    ),
    "gram_product": same(regression, lambda x, y: x.T @ (x @ x[:2].T)),
}


def keyed(count):
    """Rows with unsorted ids below `count(rows)`. One id has a third of the rows."""

    def inputs(rng, n):
        rows = n * n // 4
        ids = rng.integers(0, count(rows), rows) * (rng.random(rows) < 0.67)
        return [1 + random(rng, (rows, 2)) / n, ids]

    return inputs


def running_by_id(name, step=1):
    def reference(data, ids):
        return getattr(pd.DataFrame(data[::step]).groupby(ids[::step]), name)().to_numpy()[::step]

    return reference


def many_segments(ids):
    """Enough for many result tiles, whether those are set by `max_tile` or by the budget."""
    return len(ids) // 4 if len(ids) < 10**4 else 8 * len(ids)


UNSORTED_CASES = {
    "unsorted_max_in_buckets": Case(
        keyed(lambda rows: rows // 4),
        lambda data, ids: oc.unsorted_segment_max(data, ids, many_segments(ids)),
        by_segment(np.maximum, 0, many_segments),
    ),
    "sparse_unsorted_min": Case(
        lambda rng, n: [-scattered(rng, tall(n), 0.03), rng.integers(0, 2 * n, n + 5)],
        lambda data, ids: oc.unsorted_segment_min(data, ids, 4 * len(ids)),
        by_segment(np.minimum, 0, lambda ids: 4 * len(ids)),
    ),
    "unsorted_cumprod": Case(
        keyed(lambda rows: 5),
        lambda data, ids: oc.unsorted_segment_cumprod(data, ids, 5),
        running_by_id("cumprod"),
    ),
    "unsorted_cummax_in_buckets": Case(
        keyed(lambda rows: rows // 4),
        lambda data, ids: oc.unsorted_segment_cummax(data, ids, many_segments(ids), reverse=True),
        running_by_id("cummax", -1),
    ),
}


def stored(arrays, folder, **options):
    """The arrays as files, opened."""
    tensors = []
    for position, array in enumerate(arrays):
        if sp.issparse(array):
            tensors.append(oc.save(array, folder / f"{position}.zarr", **options))
        else:
            np.save(folder / f"{position}.npy", array)
            tensors.append(oc.open(folder / f"{position}.npy"))
    return tensors


def assert_right(case, arrays, result):
    expected, result = np.asarray(case.reference(*map(dense, arrays))), dense(result)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(result, expected, rtol=0, atol=case.tolerance * abs(expected).max())
