"""Tensors behave as NumPy arrays do, lazily, or refuse."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
import scipy.special
import sparse
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import array_api
from hypothesis.extra import numpy as hnp

import outcore as oc
from helpers import dense, positive_definite

QUICK = settings(max_examples=60, deadline=None, derandomize=True, database=None)
SHAPES = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6)
TILES = st.sampled_from([None, 2, 3])
DTYPES = st.sampled_from(["bool", "int8", "uint16", "int64", "float32", "float64", "complex64"])
A = np.arange(1.0, 25.0).reshape(2, 3, 4)
M = positive_definite(np.random.default_rng(0), 5, "complex128")


def counting(shape, dtype="float64"):
    return (np.arange(np.prod(shape, dtype=int)) * 7 % 5).astype(dtype).reshape(shape)


def assert_same(tensor, expected, **options):
    expected = np.asarray(expected)
    assert isinstance(tensor, oc.Tensor)
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    result = dense(tensor.compute(**options))
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(result, expected, rtol=2e-6, atol=1e-12)


@QUICK
@given(st.data(), SHAPES, TILES)
def test_indexing(data, shape, max_tile):
    array, key = counting(shape), data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    assert_same(oc.asarray(array)[key], array[key], max_tile=max_tile)


@QUICK
@given(st.data(), TILES)
def test_indexing_a_sparse_matrix(data, max_tile):
    array = counting((7, 9)) * (counting((7, 9)) > 2)
    key = data.draw(hnp.basic_indices(array.shape))
    assert_same(oc.asarray(sp.csr_array(array))[key], array[key], max_tile=max_tile)


@QUICK
@given(hnp.mutually_broadcastable_shapes(num_shapes=2, min_side=0), DTYPES, DTYPES, TILES)
def test_broadcasting_and_promotion(shapes, first, second, max_tile):
    a, b = map(counting, shapes.input_shapes, (first, second))
    assert_same(oc.asarray(a) * b + 2, a * b + 2, max_tile=max_tile)
    assert_same(a >= oc.asarray(b).real, a >= b.real, max_tile=max_tile)


@QUICK
@given(st.data(), SHAPES, DTYPES, st.sampled_from(["sum", "prod", "any", "all", "max"]), TILES)
def test_reductions(data, shape, dtype, name, max_tile):
    array = counting(shape, "float32" if (name, dtype) == ("max", "complex64") else dtype)
    axis = data.draw(st.none() | hnp.valid_tuple_axes(len(shape)))
    options = {"axis": axis, "keepdims": data.draw(st.booleans())}
    try:
        with np.errstate(all="raise"):
            expected = getattr(np, name)(array, **options)
    except ValueError:
        with pytest.raises(oc.OutcoreError, match="empty"):
            getattr(np, name)(oc.asarray(array), **options)
    else:
        assert_same(getattr(np, name)(oc.asarray(array), **options), expected, max_tile=max_tile)


@QUICK
@given(hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0), DTYPES, TILES)
def test_matmul(shapes, dtype, max_tile):
    a, b = (counting(shape, dtype) for shape in shapes.input_shapes)
    assert_same(oc.asarray(a) @ b, a @ b, max_tile=max_tile)


@pytest.mark.parametrize(
    "expression",
    [
        lambda a: np.exp(-a),
        lambda a: scipy.special.erf(a / 10),
        lambda a: divmod(a, 5)[1],
        lambda a: 2**a // 3,
        lambda a: ~(a > 3) | (a == 20),
        lambda a: np.add.reduce(a),
        lambda a: np.mean(a.astype("int8"), axis=(0, -1)),
        lambda a: np.var(a, 1, ddof=1),
        lambda a: np.clip(a, None, a[0]),
        pytest.param(
            lambda a: np.clip(a.astype("uint8"), -5, 300),
            marks=pytest.mark.skipif(np.__version__.startswith("2.0."), reason="NumPy overflows"),
        ),
        lambda a: np.where(a > 5, 1, a),
        lambda a: np.swapaxes(a, 0, -1),
        lambda a: np.transpose(a, (1, 2, 0)).reshape(4, -1),
        lambda a: np.squeeze(np.expand_dims(a, (0, 2))),
        lambda a: np.broadcast_to(a[0, 0], (3, 4)),
        lambda a: np.stack([a, A], -1),
        lambda a: np.concatenate([a, a[:1]], axis=None),
        lambda a: np.cumsum(a, 1),
        lambda a: np.cumsum(a > 3),
        lambda a: np.cumprod(a / 9, -1),
        lambda a: np.dot(a, A[0].T),
        lambda a: np.outer(a[0], a[1, 0]),
        lambda a: np.diagonal(a),
        lambda a: np.linalg.diagonal(a, offset=-1),
        lambda a: np.trace(a, 1, 2, 1),
        lambda a: np.diag(a[0, 0], -2),
        lambda a: np.triu(a, -1),
        lambda a: np.linalg.norm(a, axis=1),
        lambda a: np.zeros_like(a) + np.ones_like(a, "int8"),
        lambda a: (a * 1j).imag + a.imag,
        lambda a: np.einsum("bij,bkj->bik", a, a),
        lambda a: np.einsum("...j,j", a, A[0, 0]),
        lambda a: np.einsum("ii", a[0, :, :3]),
        lambda a: np.einsum("ij,jk,kl->li", a[0], a[1].T, A[0]),
        lambda a: np.tensordot(a, a, ([0, 2], [0, 2])),
        lambda a: np.tensordot(a[0], a[1, 0], 0),
        lambda a: np.inner(a, a[0]) + np.vecdot(a * 1j, a)[..., None],
        lambda a: a.dot(A.swapaxes(1, 2)),
        lambda a: np.hstack([a, A]),
        lambda a: np.hstack([a[0, 0], 1.0]),
        lambda a: np.vstack([a[0], a[1, 0]]),
        lambda a: np.column_stack([a[0], a[1, :, 0]]),
        lambda a: np.diff(a**2, 2),
        lambda a: np.diff(a > 5, axis=1, prepend=True),
        lambda a: np.moveaxis(a, [0, 1], [-1, 0]),
        lambda a: np.flip(a, (0, 2)),
        lambda a: np.round(a / 8, 2) + (a * 5).astype(int).round(-1),
        lambda a: np.isclose(a, A + 2e-4),
        lambda a: np.allclose(a, A + 2e-4) | np.allclose(a, A + 1e-9),
        lambda a: np.cov(a[0] ** 2, a[1], rowvar=False),
        lambda a: np.cov(a[0, 0] * 1j, bias=True),
        lambda a: np.corrcoef(np.sin(a[0])),
        lambda a: np.average(a, 1, weights=[1, 2, 3]),
        lambda a: np.ptp(a, 0) + np.count_nonzero(a % 3, 0),
        lambda a: np.full_like(a, 2.5) + np.atleast_2d(a[0, 0]),
        lambda a: np.linalg.norm(a, np.inf, 1) + np.linalg.norm(a, 1, 1),
        lambda a: a.clip(2, 9).cumsum(0).take([2, 0], 1).flatten().copy(),
    ],
)
def test_numpy_functions(expression):
    assert_same(expression(oc.asarray(A)), expression(A), max_tile=2)


@QUICK
@given(st.data(), SHAPES, TILES)
def test_selection_along_an_axis(data, shape, max_tile):
    array = counting((*shape, 5))
    axis = data.draw(st.sampled_from([at for at, size in enumerate(array.shape) if size]))
    size = array.shape[axis]
    indices = hnp.arrays(
        "int16", hnp.array_shapes(max_dims=2), elements=st.integers(-size, size - 1)
    )
    key = *[slice(None)] * axis, data.draw(indices | hnp.arrays(bool, size))
    assert_same(oc.asarray(array)[key], array[key], max_tile=max_tile)


@QUICK
@given(st.data(), st.sampled_from([np.asarray, sp.csr_array]), TILES)
def test_selection_of_rows_and_columns(data, kind, max_tile):
    array = counting((7, 9)) * (counting((7, 9)) > 1)
    rows, columns = (data.draw(st.lists(st.integers(0, n - 1), max_size=12)) for n in (7, 9))
    selected = oc.asarray(kind(array))[np.ix_(rows, columns)]
    assert selected.is_sparse == (kind is sp.csr_array)
    assert_same(selected, array[np.ix_(rows, columns)], max_tile=max_tile)


def test_a_tensor_is_an_index():
    t = oc.asarray(A)
    assert_same(t[t % 5 > 2], A[A % 5 > 2], max_tile=2)
    assert_same(t[:, t.sum((0, 2)) > 80], A[:, A.sum((0, 2)) > 80])
    assert_same(np.take(t, np.sin(t[0]).argmax(1), -1), np.take(A, np.sin(A[0]).argmax(1), -1))


@pytest.mark.parametrize("key", [[0, 2], [-3], [True], np.uint64([2**63]), [0.0], oc.asarray([5])])
def test_a_bad_index_is_an_index_error(key):
    with pytest.raises(IndexError) as caught:
        oc.asarray(A)[key]
    assert isinstance(caught.value, oc.OutcoreError)


STANDARD = array_api.make_strategies_namespace(np)
WITH_GAPS = st.sampled_from([0.0, 1.0, -2.5, 3.0, np.nan, np.nan, np.inf])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(QUICK, max_examples=200)
@given(
    st.data(),
    STANDARD.arrays(STANDARD.floating_dtypes(), (3, 4, 2), elements=WITH_GAPS, fill=st.nothing()),
    st.sampled_from(
        [
            "nansum",
            "nanprod",
            "nanmean",
            "nanvar",
            "nanstd",
            "nanmin",
            "nanmax",
            "nancumsum",
            "nancumprod",
            "nanargmax",
            "nanargmin",
            "argmax",
            "argmin",
            "count_nonzero",
        ]
    ),
    TILES,
)
def test_missing_values(data, array, name, max_tile):
    function, axis = getattr(np, name), data.draw(st.none() | st.integers(-3, 2))
    try:
        expected = function(array, axis)
    except ValueError:
        with pytest.raises(oc.OutcoreError, match="NaN"):
            function(oc.asarray(array), axis).compute(max_tile=max_tile)
    else:
        # Where the only number is an infinity, NumPy may point at a NaN, and outcore never does.
        assume("nanarg" not in name or not np.isinf(array).any())
        assert_same(function(oc.asarray(array), axis), expected, max_tile=max_tile)


# These are the element-wise functions of the array API standard, by their number of operands.
UNARY = [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "bitwise_invert",
    "ceil",
    "conj",
    "cos",
    "cosh",
    "exp",
    "expm1",
    "floor",
    "imag",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log10",
    "log1p",
    "log2",
    "logical_not",
    "negative",
    "positive",
    "real",
    "reciprocal",
    "round",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "tan",
    "tanh",
    "trunc",
    "nan_to_num",
]
BINARY = [
    "add",
    "atan2",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "copysign",
    "divide",
    "equal",
    "floor_divide",
    "greater",
    "greater_equal",
    "hypot",
    "less",
    "less_equal",
    "logaddexp",
    "logical_and",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "nextafter",
    "not_equal",
    "pow",
    "remainder",
    "subtract",
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", UNARY + BINARY)
@settings(QUICK, max_examples=6)
@given(data=st.data())
def test_the_array_api_functions(name, data):
    shapes = data.draw(STANDARD.mutually_broadcastable_shapes(1 + (name in BINARY), max_side=4))
    arrays = [data.draw(STANDARD.arrays(STANDARD.scalar_dtypes(), x)) for x in shapes.input_shapes]
    function = getattr(np, name)
    try:
        expected = function(*arrays)
    except (TypeError, ValueError):
        with pytest.raises(oc.OutcoreError):
            function(*map(oc.asarray, arrays)).compute()
    else:
        assert_same(function(*map(oc.asarray, arrays)), expected, max_tile=2)


def test_a_scalar_is_formatted_and_rounded():
    mean = oc.asarray(A).mean() / 3
    assert (f"{mean:.2f}", round(mean), round(mean, 1)) == ("4.17", 4, 4.2)


def test_compute_keeps_lists_and_dicts():
    t = oc.asarray(A)
    found = oc.compute({"low": t.min(), "both": [t.max(), t.sum()]})
    assert found == ({"low": 1, "both": [24, 300]},)


@pytest.mark.parametrize("trans", [0, 1, "C"])
@pytest.mark.parametrize("lower", [False, True])
def test_scipys_keywords_on_the_solves(lower, trans):
    options = {"lower": lower, "trans": trans, "unit_diagonal": trans == 1, "check_finite": False}
    expected = scipy.linalg.solve_triangular(M, M[0], **options)
    assert_same(oc.solve_triangular(M, M[0], **options), expected, max_tile=2)
    pair = scipy.linalg.cho_factor(M, lower=lower)
    assert_same(oc.cho_solve(pair, M[0], overwrite_b=True), np.linalg.solve(M, M[0]))


@pytest.mark.parametrize("upper", [False, True])
def test_numpy_cholesky(upper):
    one_triangle = np.triu(M) if upper else np.tril(M)
    expected = np.linalg.cholesky(M, upper=upper)
    assert_same(np.linalg.cholesky(oc.asarray(one_triangle), upper=upper), expected, max_tile=2)


@pytest.mark.parametrize(
    "expression",
    [
        np.linalg.eigh,
        np.sort,
        np.fft.fft,
        np.add.accumulate,
        np.modf,
        lambda t: np.add(t, 1, out=np.empty(A.shape)),
        lambda t: np.sum(t, where=A > 1),
        lambda t: np.linalg.norm(t[0], 2),
        lambda t: t[[0, 1], [0, 1]],
        lambda t: t[0, :, [0, 1]],
        lambda t: np.take(t, [True, False]),
        lambda t: np.nan_to_num(t, copy=False),
        lambda t: np.einsum("ij->i", t),
        lambda t: np.tensordot(t, t, 1),
    ],
)
def test_what_is_unsupported_raises(expression):
    with pytest.raises(oc.OutcoreError):
        expression(oc.asarray(A))


def test_augmented_assignment_leaves_the_old_tensor():
    old = new = oc.asarray(A)
    new += 1
    np.testing.assert_array_equal(oc.compute(old, new), [A, A + 1])


def test_a_result_is_the_callers_own():
    array, matrix = A.copy(), sp.csr_array(A[0])
    results = oc.compute(array, oc.asarray(array).T, matrix, oc.asarray(matrix).T)
    for result in results:
        (result if isinstance(result, np.ndarray) else result.data)[...] = 0
    np.testing.assert_array_equal(array, A)
    np.testing.assert_array_equal(matrix.toarray(), A[0])


def test_other_libraries_cannot_load_a_huge_tensor():
    np.testing.assert_array_equal(sp.csr_array(A[0].T) @ oc.asarray(A[1]), A[0].T @ A[1])
    with pytest.raises(oc.OutcoreError, match=r"oc\.matmul"):
        sp.eye_array(10**5) @ oc.eye(10**5)


@pytest.mark.parametrize("on_workers", [False, True])
def test_dask_arrays_in_and_out(on_workers, client, tmp_path):
    options = {"client": on_workers and client, "max_tile": 40}
    scheduler = client if on_workers else "threads"
    matrix = positive_definite(np.random.default_rng(1), 100)
    factor = oc.cholesky(da.from_array(matrix, chunks=(33, 70)) * 1)
    expected = np.linalg.cholesky(matrix)
    assert_same(factor, expected, **options)
    assert_same(oc.save(factor, tmp_path / "out", **options), expected)
    exported = (factor + 1).to_dask(**options)
    del factor
    assert exported.npartitions > 1
    for _ in range(2):
        np.testing.assert_allclose(
            exported.sum(0).compute(scheduler=scheduler), (expected + 1).sum(0)
        )


@pytest.mark.integration
def test_sparse_dask_arrays_in_and_out():
    matrix = counting((30, 20)) * (counting((30, 20)) > 3)
    tensor = oc.asarray(da.from_array(sparse.COO(matrix), chunks=(7, 9), asarray=False))
    assert tensor.is_sparse
    exported = (2 * tensor).to_dask(max_tile=8)
    assert isinstance(exported.blocks[0, 0].compute(), sparse.SparseArray)
    np.testing.assert_array_equal(dense(exported.compute()), 2 * matrix)


def test_dask_compute():
    factor = oc.cholesky(M)
    whole, total, other = dask.compute(factor, factor.sum(), da.ones(3).sum())
    np.testing.assert_allclose(whole, np.linalg.cholesky(M))
    np.testing.assert_allclose([total, other], [whole.sum(), 3])


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (np.linalg.det, "slogdet"),
        (np.linalg.pinv, r"oc\.lstsq"),
        (np.linalg.inv, r"oc\.cho_inverse.*positive definite"),
        (np.linalg.svd, r"oc\.svd\(x, k\)"),
        (np.linalg.eigh, r"oc\.eigh\(a, k\)"),
        (np.median, r"tensor; call \.compute\(\)"),
        (np.sort, "whole_axes=-1"),
        (np.add.accumulate, r"np\.cumsum"),
    ],
)
def test_a_refusal_names_the_real_substitute(function, advice):
    with pytest.raises(oc.OutcoreError, match=advice) as refusal:
        function(oc.asarray(M))
    assert "map_blocks" not in str(refusal.value) or "whole_axes" in str(refusal.value)
