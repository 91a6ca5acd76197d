"""Random compositions of ops over every kind of source, checked against NumPy.

A seed decides everything: the budget, the threads, the sources and their chunks, and the ops.
Operands are drawn from all that has been made so far, so many are used twice.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import h5py
import numpy as np
import scipy.io
import scipy.linalg
import scipy.sparse as sp
import zarr

import outcore as oc
from differential_integers import check_integer_case, pick
from differential_tables import draw_table, draw_unsorted

MOST_OPS = 8
# The reference must be quick, so no case has a larger value or a costlier product.
MOST_ELEMENTS = 2**20
MOST_FLOPS = 2**30
# Seeds from here on also draw factors and traced functions. The earlier ones keep their cases.
FIRST_FACTOR_SEED = 10**9
# Seeds from here on draw selections, decompositions and NumPy's other habits instead.
FIRST_ANALYSIS_SEED = 2 * 10**9
# Seeds from here on draw tables and unsorted segment ops instead.
FIRST_TABLE_SEED = 3 * 10**9
# Seeds from here on draw ranges by axis and by block, and quantized products, instead.
FIRST_WEIGHTS_SEED = 4 * 10**9
# Seeds from here on draw one integer sum or product near the limits of its dtype.
FIRST_INTEGER_SEED = 5 * 10**9


class Value(NamedTuple):
    tensor: oc.Tensor
    expected: np.ndarray
    text: str
    # Rounding errors are relative to the largest number that went into a value.
    scale: float


class UnsuitableError(Exception):
    """The drawn op cannot be applied to the drawn operand."""


def require(condition):
    if not condition:
        raise UnsuitableError


def log_uniform(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))


def draw_chunks(rng, shape):
    """Whole axes are common, and chunks are never so small that writing them takes long."""
    return tuple(n if rng.random() < 0.45 else log_uniform(rng, max(1, n // 6), n) for n in shape)


def from_npy(rng, array, path):
    np.save(f"{path}.npy", np.asfortranarray(array) if rng.random() < 0.3 else array)
    return oc.open(f"{path}.npy") if rng.random() < 0.7 else np.load(f"{path}.npy", mmap_mode="r")


def from_npz(rng, array, path):
    (np.savez if array.size > 2**16 else np.savez_compressed)(f"{path}.npz", array)
    return oc.open(f"{path}.npz")


def from_zarr(rng, array, path):
    options = {"chunks": draw_chunks(rng, array.shape), "zarr_format": pick(rng, (2, 3, 3))}
    zarr.create_array(path, data=array, compressors=pick(rng, (None, "auto")), **options)
    return oc.open(path)


def from_hdf5(rng, array, path):
    with h5py.File(f"{path}.h5", "w") as file:
        file.create_dataset(
            "x", data=array, chunks=pick(rng, (None, draw_chunks(rng, array.shape)))
        )
    return oc.open(f"{path}.h5", key="x")


def from_dask(rng, array, path):
    return da.from_array(array, chunks=draw_chunks(rng, array.shape))


def from_store(rng, array, path):
    return oc.save(array, path, max_tile=max(draw_chunks(rng, array.shape)), memory="32MiB")


def from_sparse_npz(rng, matrix, path):
    sp.save_npz(f"{path}.npz", matrix.asformat(pick(rng, ("csr", "csc", "coo"))), compressed=False)
    return oc.open(f"{path}.npz")


def from_matrix_market(rng, matrix, path):
    if not matrix.nnz:  # SciPy would write it as real, whatever its dtype.
        return matrix
    scipy.io.mmwrite(f"{path}.mtx", matrix, symmetry="general")
    return oc.open(f"{path}.mtx")


def from_anndata(rng, matrix, path):
    with h5py.File(f"{path}.h5ad", "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
        group.update({name: getattr(matrix, name) for name in ("data", "indices", "indptr")})
    return oc.open(f"{path}.h5ad", key="X")


def from_memory(rng, array, path):
    return array


DENSE_SOURCES = from_memory, from_npy, from_npz, from_zarr, from_zarr, from_hdf5, from_dask
SPARSE_SOURCES = from_memory, from_sparse_npz, from_matrix_market, from_anndata


class Composition:
    """Builds one case. `values` holds every tensor so far, beside what NumPy makes of it."""

    def __init__(self, seed, folder):
        self.rng, self.folder, self.values = np.random.default_rng(seed), Path(folder), []
        families = {0: (), 1: NEWER_OPS, 2: ANALYSIS_OPS, 3: TABLE_OPS, 4: WEIGHTS_OPS}
        self.files, self.ops = 0, OPS + families[seed // FIRST_FACTOR_SEED]

    def source(self, shape, may_be_sparse=True, values=None):
        rng = self.rng
        require(math.prod(shape) <= MOST_ELEMENTS)
        stored = pick(rng, ("float64", "float64", "float64", "float32", "int8", "complex128"))
        if values is None:
            values = rng.integers(-8, 9, shape, "int8").astype(stored)
            if stored != "int8":
                values = values / 8 if stored != "complex128" else (values + 1j * values[::-1]) / 8
        array, kinds = values, DENSE_SOURCES
        if may_be_sparse and len(shape) == 2 and rng.random() < 0.25:
            # Squaring the shares leaves a few rows much fuller than the rest.
            shares = pick(rng, (0.002, 0.05)) * 3 * rng.random((shape[0], 1)) ** 2
            values = values * (rng.random(shape, "float32") < shares)
            array, kinds = sp.csr_array(values), SPARSE_SOURCES
        kind, self.files = pick(rng, (*kinds, from_store)), self.files + 1
        tensor = oc.asarray(kind(rng, array, self.folder / f"input{self.files}"))
        if values.dtype.name in ("float32", "int8"):
            tensor, values = tensor.astype("float64"), values.astype("float64")
        text = f"{kind.__name__}({'sparse ' * tensor.is_sparse}{array.dtype}{list(shape)})"
        return Value(tensor, values, text, float(abs(values).max(initial=1)))

    def partner(self, shape):
        """A value of this shape: if there is one, then often an earlier one or its transpose."""
        earlier = [each for each in self.values if each.expected.shape == shape]
        earlier += [
            each._replace(tensor=each.tensor.T, expected=each.expected.T, text=f"{each.text}.T")
            for each in self.values
            if each.expected.shape == shape[::-1]
        ]
        return (
            pick(self.rng, earlier) if earlier and self.rng.random() < 0.7 else self.source(shape)
        )

    def ids(self, rows, segments, ordered):
        ids = self.rng.integers(0, segments, rows).astype(pick(self.rng, ("int32", "int64")))
        return self.source((rows,), False, np.sort(ids) if ordered else ids)

    def grow(self):
        """Apply one more op, most often to the newest value."""
        while True:
            x = self.values[-1] if self.rng.random() < 0.7 else pick(self.rng, self.values)
            try:
                step = pick(self.rng, self.ops)(self, x)
            except UnsuitableError:
                continue
            expected = np.asarray((step.reference or step.op)(*(v.expected for v in step.operands)))
            if expected.size:
                break
        tensor = step.op(*(each.tensor for each in step.operands))
        largest = float(abs(expected).max())
        scale = max(largest, *(each.scale for each in step.operands))
        if largest > 8:
            tensor, expected, scale = tensor / largest, expected / largest, scale / largest
        text = f"{step.name}({', '.join(each.text for each in step.operands)})"
        self.values.append(Value(tensor, expected, text, scale))


class Step(NamedTuple):
    name: str
    op: Callable
    operands: tuple
    reference: Callable | None = None  # by default `op`, applied to NumPy's arrays


def dense(x):
    return x.todense() if isinstance(x, oc.Tensor) else x


def unary(case, x):
    name, op = pick(
        case.rng,
        [
            ("sin", lambda a: np.sin(a.real)),
            ("negative", np.negative),
            ("abs", abs),
            ("conj", np.conjugate),
            ("plus one", lambda a: dense(a) + 1),
            ("clip", lambda a: np.clip(a.real, -0.5, 0.25)),
            ("where", lambda a: np.where(dense(a).real > 0, dense(a).real, -dense(a).real / 2)),
        ],
    )
    return Step(name, op, (x,))


def binary(case, x):
    shape = x.expected.shape
    require(shape)
    other = case.partner(shape if case.rng.random() < 0.7 else shape[-1:])
    ufunc = pick(case.rng, (np.add, np.subtract, np.multiply))
    stays_sparse = ufunc is np.multiply or other.expected.shape == shape
    return Step(ufunc.__name__, lambda a, b: ufunc(a if stays_sparse else dense(a), b), (x, other))


def transpose(case, x):
    axes = case.rng.permutation(x.expected.ndim).tolist()
    return Step(f"transpose{axes}", lambda a: a.transpose(axes), (x,))


def take_slice(case, x):
    def draw(size):
        start, stop = sorted(case.rng.integers(0, size + 1, 2).tolist())
        step = pick(case.rng, (2, 7, 40, -1))
        return pick(case.rng, (slice(None), slice(start, stop + 1), slice(None, None, step)))

    key = tuple(map(draw, x.expected.shape))
    return Step(f"slice{key}", lambda a: a[key], (x,))


def reshape(case, x):
    require(x.expected.ndim)
    shape, axis = x.expected.shape, int(case.rng.integers(x.expected.ndim))
    part = pick(case.rng, [d for d in range(1, min(shape[axis], 64) + 1) if shape[axis] % d == 0])
    split = (*shape[:axis], *case.rng.permutation([part, shape[axis] // part]), *shape[axis + 1 :])
    merged = (*shape[:axis], -1, *shape[axis + 2 :])
    wanted = pick(case.rng, (split, split, merged, (-1, part)) if len(shape) < 4 else (merged,))
    return Step(f"reshape{tuple(map(int, wanted))}", lambda a: dense(a).reshape(wanted), (x,))


def concatenate(case, x):
    require(x.expected.ndim and 2 * x.expected.size <= MOST_ELEMENTS)
    axis, other = int(case.rng.integers(x.expected.ndim)), case.partner(x.expected.shape)
    return Step(f"concatenate{axis}", lambda a, b: np.concatenate([a, b], axis), (x, other))


def reduce(case, x):
    require(x.expected.size > 16)
    axis = pick(case.rng, (*range(x.expected.ndim), *range(x.expected.ndim), None))
    names = [pick(case.rng, ("sum", "mean", "var", "max", "min")) for _ in range(3)]
    names = names[: case.rng.integers(1, 4)]

    def op(a):
        a = a.real if {"max", "min"} & set(names) else a
        return sum(getattr(np, name)(a, axis, keepdims=True) for name in names)

    return Step(f"{'+'.join(names)}[{axis}]", op, (x,))


def standardize(case, x):
    require(x.expected.ndim)
    return Step("standardize", lambda a: (dense(a) - a.mean(0)) / np.sqrt(a.var(0) + 1), (x,))


def gram(case, x):
    require(x.expected.ndim >= 2)
    flipped = case.rng.random() < 0.5
    *batch, rows, inner = (x.expected.mT if flipped else x.expected).shape
    require(math.prod(batch) * rows**2 <= min(MOST_ELEMENTS, MOST_FLOPS // inner))
    other = pick(case.rng, (lambda a: a.mT, lambda a: a.mT.conj()))
    return Step(f"gram{int(flipped)}", lambda a: other(a) @ a if flipped else a @ other(a), (x,))


def matmul(case, x):
    require(x.expected.ndim >= 2)
    rows, inner = math.prod(x.expected.shape[:-1]), x.expected.shape[-1]
    most = min(MOST_ELEMENTS // max(rows, inner), MOST_FLOPS // x.expected.size)
    columns = pick(case.rng, (min(most, x.expected.shape[-2]), log_uniform(case.rng, 1, most)))
    other = case.partner((inner, max(1, columns)) if case.rng.random() < 0.8 else (inner,))
    op = pick(case.rng, (oc.matmul, oc.matmul, oc.sparse_matmul))
    return Step(op.__name__, op, (x, other), np.matmul)


def reduced(make):
    """Reduce the result of `make` at once, so that the planner may stream it."""

    def draw(case, x):
        step, axis = make(case, x), pick(case.rng, (1, -2, None))
        name = pick(case.rng, ("sum", "max"))

        def after(op):
            return lambda *given: getattr(abs(dense(op(*given)))[None, ..., None], name)(axis)

        reference = after(step.reference or step.op)
        return Step(f"{name}[{axis}] of {step.name}", after(step.op), step.operands, reference)

    return draw


def structure(case, x):
    require(x.expected.ndim == 2)
    k, identity = int(case.rng.integers(-2, 3)), np.eye(*x.expected.shape)
    return pick(
        case.rng,
        [
            Step(f"tril{k}", lambda a: np.tril(a, k), (x,)),
            Step(f"triu{k}", lambda a: np.triu(a, k), (x,)),
            Step(f"diagonal{k}", lambda a: np.diagonal(a, k), (x,)),
            Step(
                "add_diagonal", lambda a: oc.add_diagonal(a, 2.0), (x,), lambda a: a + 2 * identity
            ),
        ],
    )


def factor(case, x):
    require(x.expected.ndim == 2)
    x = x if len(x.expected) <= x.expected.shape[1] else case.partner(x.expected.shape[::-1])
    size = len(x.expected)
    require(size * x.expected.size <= MOST_FLOPS // 2)
    shift = 1 + float(np.linalg.norm(x.expected)) ** 2 / 8

    def ours(a):
        return oc.cholesky(oc.add_diagonal(a @ a.conj().T / shift, 1.0))

    def theirs(a):
        return np.linalg.cholesky(a @ a.conj().T / shift + np.eye(size))

    name, use, reference = pick(
        case.rng,
        [
            ("cholesky", lambda f, a: f, lambda f, a: f),
            ("cho_solve", oc.cho_solve, lambda f, a: scipy.linalg.cho_solve((f, True), a)),
            ("solve_triangular", oc.solve_triangular, np.linalg.solve),
            (
                "cho_inverse",
                lambda f, a: oc.cho_inverse(f),
                lambda f, a: np.linalg.inv(f @ f.T.conj()),
            ),
            ("logdet", lambda f, a: oc.logdet(f), lambda f, a: 2 * np.log(f.diagonal().real).sum()),
        ],
    )
    return Step(name, lambda a: use(ours(a), a), (x,), lambda a: reference(theirs(a), a))


def sparse_factor(case, x):
    """Apply the factor of a random sparse matrix, which may be stored first, to the rows of `x`."""
    require(x.expected.ndim in (1, 2) and len(x.expected) <= 700)
    rng, size = case.rng, len(x.expected)
    density = min(1, pick(rng, (0.5, 2, 4, 30)) / size)
    dtype = pick(rng, ("float64", "float64", "complex128"))
    below = sp.tril(sp.random_array((size, size), density=density, dtype=dtype, rng=rng), -1)
    off = below + below.conj().T
    matrix = sp.csr_array(off + sp.diags_array(1 + abs(off).sum(axis=1)))
    kind, case.files = pick(rng, (*SPARSE_SOURCES, from_store)), case.files + 1
    path, a = case.folder / f"input{case.files}", matrix.toarray()
    given = kind(rng, sp.csr_array(sp.tril(matrix)) if rng.random() < 0.3 else matrix, path)
    f = oc.cho_factor(given, pick(rng, ("auto", "auto", "natural", rng.permutation(size))))
    return use_factor(case, x, f, a, kind.__name__)


def low_rank_factor(case, x):
    """The same for a kernel matrix, which is made from points or comes from any source."""
    require(x.expected.ndim in (1, 2) and len(x.expected) <= 700)
    rng, size = case.rng, len(x.expected)
    points, nuggets = rng.random((size, pick(rng, (1, 1, 2)))), 1 + rng.random(size)
    length, turn = pick(rng, (0.02, 0.3, 3)), pick(rng, (0, 0, 2j))

    def kernel(p, q):
        gaps = p[:, None] - q
        return np.exp(turn * gaps[..., 0] - (gaps**2).sum(-1) / length**2)

    a, case.files = kernel(points, points) + np.diag(nuggets), case.files + 1
    given = oc.add_diagonal(oc.pairwise(kernel, points), nuggets)
    if not turn and rng.random() < 0.3:
        given = case.source(a.shape, may_be_sparse=False, values=a).tensor
    f = oc.cho_factor(given, pick(rng, ("auto", "auto", "natural")), tolerance=1e-12)
    return use_factor(case, x, f, a, "low-rank")


def traced_function(case, x):
    """The gradient of a function of pairs, for its points or for its parameter."""
    require(x.expected.ndim == 2 and x.expected.dtype.kind == "f")
    left, right = (case.rng.random(size) for size in x.expected.shape)
    gaps, at = left[:, None] - right, pick(case.rng, (0, 1, 2))

    def ours(upstream):
        p, q, scale = tensors = oc.asarray(left), oc.asarray(right), oc.asarray(3.0)
        matrix = oc.pairwise(lambda a, b, s: np.sin(s * (a[:, None] - b)), p, q, [scale])
        return oc.grad(matrix, [tensors[at]], upstream)[0]

    def reference(upstream):
        return (upstream * np.cos(3 * gaps) * (3, -3, gaps)[at]).sum((1, 0, None)[at])

    return Step(f"pairwise gradient {at}", ours, (x,), reference)


def use_factor(case, x, f, a, kind):
    rng, size, path = case.rng, len(a), case.folder / f"input{case.files}"
    options = {"max_tile": log_uniform(rng, max(8, size / 8), size), "threads": 2}
    if (home := pick(rng, ("lazy", "persisted", "opened"))) == "persisted":
        f = f.persist(**options)
    elif home == "opened":
        oc.save(f, f"{path}-factor", **options)
        f = oc.open(f"{path}-factor")
    order = f.permutation.compute()
    lower, back = np.linalg.cholesky(a[np.ix_(order, order)]), np.argsort(order)
    root = lower[np.ix_(back, back)]
    name, op, reference = pick(
        rng,
        [
            ("solve", f.solve, partial(np.linalg.solve, a)),
            ("sample", f.sample, partial(np.matmul, root)),
            ("precise", partial(f.sample, precision=True), partial(np.linalg.solve, root.T.conj())),
            ("whiten", f.whiten, partial(np.linalg.solve, root)),
            ("lower", lambda b: f.lower @ b, partial(np.matmul, lower)),
            ("logdet", lambda b: dense(b) * f.logdet(), lambda b: b * np.linalg.slogdet(a)[1]),
            (
                "inverse_diagonal",
                lambda b: dense(b).T * f.inverse_diagonal(),
                lambda b: b.T * np.linalg.inv(a).diagonal().real,
            ),
        ],
    )
    return Step(f"{home} {kind} factor's {name}", op, (x,), reference)


def segments(case, x):
    require(x.expected.ndim)
    rows = len(x.expected)
    count = log_uniform(case.rng, 1, rows)
    op, ufunc = pick(
        case.rng,
        [
            (oc.segment_sum, np.add),
            (oc.segment_prod, np.multiply),
            (oc.unsorted_segment_sum, np.add),
            (oc.unsorted_segment_prod, np.multiply),
        ],
    )

    def prepare(a):
        return a if ufunc is np.add else 1 + dense(a) / (8 * rows)

    def reference(a, ids):
        result = np.full((count, *a.shape[1:]), ufunc.identity, a.dtype)
        order = np.argsort(ids, kind="stable")
        found, starts = np.unique(ids[order], return_index=True)
        result[found] = ufunc.reduceat(prepare(a)[order], starts)
        return result

    ids = case.ids(rows, count, "unsorted" not in op.__name__)._replace(scale=1)
    return Step(op.__name__, lambda a, ids: op(prepare(a), ids, count), (x, ids), reference)


def scan(case, x):
    require(x.expected.ndim)
    axis = int(case.rng.integers(x.expected.ndim))
    return Step(f"cumsum{axis}", lambda a: np.cumsum(a, axis), (x,))


def users_function(case, x):
    require(x.expected.ndim == 2)

    def kernel(a, b):
        return np.cos(a @ b.T / a.shape[1])

    if len(x.expected) <= 600 and x.expected.shape[1] <= 64:
        return Step(
            "pairwise",
            lambda a: oc.pairwise(kernel, a.real),
            (x,),
            lambda a: kernel(a.real, a.real),
        )
    if len(x.expected) % 2 and x.expected.size:
        shape = min(3, len(x.expected)), x.expected.shape[1]
        return Step(
            "map_blocks_shape",
            lambda a: oc.map_blocks(
                lambda b: np.sort(b, 0)[:3], dense(a).real, whole_axes=0, shape=shape
            ),
            (x,),
            lambda a: np.sort(a.real, 0)[:3],
        )
    return Step(
        "map_blocks",
        lambda a: oc.map_blocks(np.sort, dense(a).real, whole_axes=1),
        (x,),
        lambda a: np.sort(a.real),
    )


def gradient(case, x):
    require(x.expected.ndim == 2 and x.expected.size * len(x.expected) <= MOST_FLOPS // 4)
    require(len(x.expected) ** 2 <= MOST_ELEMENTS)
    size = x.expected.size

    def ours(a):
        a = dense(a).real
        return oc.grad(np.sin(a @ a.T / size).sum(), [a])[0]

    def theirs(a):
        return 2 * np.cos(a.real @ a.real.T / size) @ a.real / size

    return Step("grad", ours, (x,), theirs)


def quantized(case, x):
    """Codes made from whole numbers are exact, so rounding cannot tell the two sides apart."""
    require(x.expected.ndim)
    codes = case.source(
        x.expected.shape, False, case.rng.integers(0, 16, x.expected.shape, "uint8")
    )

    def ours(a, codes):
        factor = oc.QuantizedTensor(codes, 0, 255)
        return dense(a) + (factor * factor).codes / 256

    return Step("quantized_mul", ours, (x, codes), lambda a, codes: a + (codes / 16) ** 2)


def draw_weights(case, shape, axis, block_size):
    """Codes whose steps are powers of two, a function that gives them ranges, and their values."""
    codes = case.source(shape, False, case.rng.integers(0, 16, shape, "uint8"))
    counts, spread = [1] * len(shape), np.arange(shape[axis]) // (block_size or 1)
    counts = list(shape) if block_size else counts
    counts[axis] = spread[-1] + 1
    steps, zeros = 2.0 ** case.rng.integers(-1, 2, counts), case.rng.integers(0, 8, counts)
    bounds = [(end * steps).reshape(counts if block_size else -1) for end in (-zeros, 255 - zeros)]
    values = (codes.expected - zeros.take(spread, axis)) * steps.take(spread, axis)
    return codes, lambda c: oc.QuantizedTensor(c, *bounds, axis=axis, block_size=block_size), values


def grouped_ranges(case, x):
    require(x.expected.ndim)
    grouping = int(case.rng.integers(x.expected.ndim)), pick(case.rng, (None, 1, 5, 32))
    codes, attach, values = draw_weights(case, x.expected.shape, *grouping)

    def ours(a, codes):
        q = attach(codes)
        ranges = {"axis": q.axis, "block_size": q.block_size}
        again = oc.quantize(oc.dequantize(q), q.min_range, q.max_range, **ranges)
        return dense(a) + oc.dequantize(again.T[::-1])[::-1].T

    return Step(f"ranges{grouping}", ours, (x, codes), lambda a, codes: a + values)


def quantized_product(case, x):
    require(x.expected.ndim == 2)
    rng, (rows, columns), is_exact = case.rng, x.expected.shape, case.rng.random() < 0.4
    depth = log_uniform(rng, 1, min(3000, MOST_ELEMENTS // max(rows, columns)))
    left, attach_left, left_values = draw_weights(case, (rows, depth), 0, None)
    flipped = rng.random() < 0.5
    grouping = (
        (int(not flipped), None) if is_exact else (pick(rng, (0, 1)), pick(rng, (None, 7, 32)))
    )
    shape = (columns, depth) if flipped else (depth, columns)
    right, attach, values = draw_weights(case, shape, *grouping)

    def ours(a, left, right):
        first, second = attach_left(left), attach(right).T if flipped else attach(right)
        product = oc.quantized_matmul(first if is_exact else oc.dequantize(first), second)
        return dense(a) + (oc.dequantize(product) if is_exact else product)

    def reference(a, left, right):
        return a + left_values @ (values.T if flipped else values)

    return Step(f"quantized_matmul{is_exact, flipped, grouping}", ours, (x, left, right), reference)


def select(case, x):
    require(x.expected.ndim)
    rng, axis = case.rng, int(case.rng.integers(x.expected.ndim))
    size = x.expected.shape[axis]
    count = log_uniform(rng, 1, min(3 * size, MOST_ELEMENTS * size // x.expected.size))
    drawn, shares = rng.integers(-size, size, count), rng.random(size)
    name, indices = pick(
        rng,
        [
            ("mask", shares < pick(rng, (0.02, 0.5, 0.95))),
            ("runs", np.sin(np.arange(size) * 20 / size) > 0),
            ("shuffle", shares.argsort()),
            ("repeats", drawn),
            ("sorted repeats", np.sort(drawn % size)),
        ],
    )
    return Step(f"select {name}{axis}", lambda a: a[*[slice(None)] * axis, indices], (x,))


def sparsify(a):
    """The peaks of a matrix, cut off so that rounding cannot make them jump."""
    peaks = np.maximum(dense(a).real - 0.75, 0)
    return peaks.tosparse() if isinstance(a, oc.Tensor) else peaks


def sample(case, x):
    require(x.expected.ndim == 2)
    (rows, columns), rank = x.expected.shape, int(case.rng.integers(1, 9))
    others = case.source((rows, rank)), case.source((columns, rank)), case.partner((rows, columns))
    name, fit = pick(
        case.rng,
        [
            ("tosparse", lambda s, u, v, y: s),
            ("sampled", lambda s, u, v, y: s * np.sin(dense(u @ v.T).real + y.real)),
            ("sampled.T", lambda s, u, v, y: (dense(v @ u.T) * s.T - s.T) @ dense(u)),
            ("sampled where", lambda s, u, v, y: np.where(s != 0, s * dense(y), 0).sum(1)),
        ],
    )
    return Step(name, lambda a, *rest: fit(sparsify(a), *rest), (x, *others))


def skip_missing(case, x):
    require(x.expected.ndim and x.expected.size > 16)
    axis = int(case.rng.integers(x.expected.ndim))
    name = pick(case.rng, ("nansum", "nanmean", "nanvar", "nanmax", "nanmin"))
    gaps = case.rng.random(x.expected.shape) < 0.3
    count = 3 if x.expected.shape[axis] % 2 and x.expected.shape[axis] > 4 else 1
    np.moveaxis(gaps, axis, 0)[:count] = False  # NumPy warns of a slice that has no number.
    marks = case.source(gaps.shape, False, gaps.astype("int8"))

    def op(a, marks):
        values, reduce = np.where(marks > 0, np.nan, dense(a).real), getattr(np, name)
        groups = (values[*(slice(None),) * axis, first::count] for first in range(count))
        return (
            np.stack([reduce(each, axis) for each in groups]) if count > 1 else reduce(values, axis)
        )

    return Step(f"{name}{axis}", op, (x, marks))


def locate(case, x):
    """Rounding could break a tie either way, so the positions are those of fresh, exact values."""
    require(x.expected.ndim)
    axis = pick(case.rng, (*range(x.expected.ndim), None))
    find = pick(case.rng, (np.argmax, np.argmin, np.count_nonzero))

    def op(a, other):
        return dense(a) + find(other.real, axis, keepdims=True)

    return Step(f"{find.__name__}{axis}", op, (x, case.source(x.expected.shape)))


def rank(case, x):
    """As in `locate`, the ranked values are fresh ones."""
    require(x.expected.ndim)
    axis, is_largest = int(case.rng.integers(x.expected.ndim)), case.rng.random() < 0.5
    k = log_uniform(case.rng, 1, x.expected.shape[axis])

    def ours(a, other):
        return a.sum(axis, keepdims=True) + sum(oc.topk(other.real, k, axis, is_largest))

    def reference(a, other):
        order = np.argsort(-other.real if is_largest else other.real, axis, stable=True)
        best = order.take(range(k), axis)
        return a.sum(axis, keepdims=True) + np.take_along_axis(other.real, best, axis) + best

    return Step(f"topk{k, axis, is_largest}", ours, (x, case.source(x.expected.shape)), reference)


def fit(case, x):
    """Fit the columns of `x` by a matrix of good condition, or project them on its Q."""
    require(x.expected.ndim in (1, 2) and len(x.expected) >= 8)
    rows = len(x.expected)
    columns = log_uniform(case.rng, 1, min(rows // 4, 200, MOST_ELEMENTS // rows))
    design = case.source((rows, columns), False, case.rng.standard_normal((rows, columns)))
    if case.rng.random() < 0.5:
        return Step("lstsq", lambda a, b: np.linalg.lstsq(b, a)[0], (x, design))

    def project(a, b):
        q, r = np.linalg.qr(b)
        return r.T @ (q.T @ a)

    return Step("qr", project, (x, design))


def contract(case, x):
    require(2 <= x.expected.ndim <= 3)
    own = "ijk"[: x.expected.ndim]
    theirs = "".join(case.rng.permutation(list(own))[: case.rng.integers(1, len(own) + 1)])
    kept = "".join(case.rng.permutation(list(own))[: case.rng.integers(len(own) + 1)])
    other = case.partner(tuple(x.expected.shape[own.index(label)] for label in theirs))
    subscripts = f"{own},{theirs}->{kept}"
    return Step(f"einsum {subscripts}", partial(np.einsum, subscripts), (x, other))


def unsorted(case, x):
    require(x.expected.ndim and 2 * x.expected.size <= MOST_ELEMENTS)
    require(x.expected.size <= 2000 * len(x.expected))  # pandas is slow with many columns.
    return Step(*draw_unsorted(case, x))


def table(case, x):
    require(x.expected.ndim and len(x.expected) <= 2**17)
    return Step(*draw_table(case, x))


OPS = (
    *(unary, binary, binary, transpose, take_slice, reshape, concatenate, reduce, standardize),
    *(gram, gram, matmul, matmul, structure, factor, segments, scan),
    *(users_function, gradient, quantized),
)
WEIGHTS_OPS = (grouped_ranges,) * 6 + (quantized_product,) * 14
NEWER_OPS = (sparse_factor,) * 5 + (low_rank_factor,) * 5 + (traced_function,) * 2
NEWER_OPS += tuple(map(reduced, (gram, matmul, factor, sparse_factor, low_rank_factor)))
ANALYSIS_OPS = (select,) * 10 + (sample,) * 4 + (skip_missing, locate, rank, fit, fit, contract) * 2
TABLE_OPS = (unsorted,) * 12 + (table,) * 4


def draw_shape(rng, elements):
    rank = pick(rng, (1, 2, 2, 2, 2, 2, 3))
    shares = rng.dirichlet([pick(rng, (1.5, 20))] * rank)
    shape = tuple(max(1, round(elements**share)) for share in shares)
    return shape if math.prod(shape) <= MOST_ELEMENTS else draw_shape(rng, elements)


def save_first(path, tensor, *_, **options):
    return [oc.save(tensor, path, **options).compute()]


def run_in_least_budget(run, tensors, options):
    """A budget that is refused is doubled. One that the refusal advises must do."""
    while True:
        try:
            return run(*tensors, **options)
        except oc.BudgetError as refusal:
            advised = re.search(r"at least (\d+MiB)", str(refusal))
            if advised:
                return run(*tensors, **options | {"memory": advised[1]})
            if options["memory"] > 2**30:
                raise
            options["memory"] *= 2


def check_case(seed, folder, client=False):
    """Run the case that `seed` stands for, and compare its results with NumPy's."""
    if seed >= FIRST_INTEGER_SEED:
        check_integer_case(seed, client)
        return
    case = Composition(seed, folder)
    rng = case.rng
    elements = log_uniform(rng, 2**9, MOST_ELEMENTS * 0.9)
    case.values.append(case.source(draw_shape(rng, elements)))
    for _ in range(rng.integers(1, MOST_OPS + 1)):
        case.grow()
    memory = max(2**21, log_uniform(rng, 4 * elements, 160 * elements))
    options = {"client": client, "scratch": Path(folder) / "scratch", "progress": False}
    if not client:
        options |= {"memory": memory, "threads": int(rng.integers(1, 9))}
    if rng.random() < 0.25:
        largest = max(max(each.expected.shape, default=1) for each in case.values)
        options["max_tile"] = max(8, log_uniform(rng, largest / 8, largest))
    wanted = [case.values[-1], pick(rng, case.values)]
    run = partial(save_first, Path(folder) / "out") if rng.random() < 0.5 else oc.compute
    try:
        results = run_in_least_budget(run, [each.tensor for each in wanted], options)
    except Exception as error:
        error.add_note(f"seed {seed}: {wanted[0].text} with {options}")
        raise
    for value, result in zip(wanted, results, strict=False):
        result = (
            result.todense() if value.tensor.is_sparse and hasattr(result, "todense") else result
        )
        where = f"seed {seed}: {value.text} with {options}"
        assert (result.shape, result.dtype) == (value.expected.shape, value.expected.dtype), where
        error = abs(result - value.expected).max()
        assert error <= 1e-8 * value.scale, f"off by {error:.3g}; {where}"
