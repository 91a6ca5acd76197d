"""Integer sums and products give the true result or an error, and only raw ops wrap around."""

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc
from helpers import dense

IDS = [0, 0, 0]
TOP = 2**63 - 1


def column(data):
    return oc.asarray(sp.csr_array(data[:, None]))


def in_own_dtype(name):
    return lambda data: getattr(np, name)(oc.asarray(data), 0, data.dtype)


SUMS = {
    "sum": in_own_dtype("sum"),
    "shared pass": lambda data: (x := oc.asarray(data)).sum(0, data.dtype) + 0 * x.max(0),
    "sparse sum": lambda data: column(data).sum(0, data.dtype),
    "sparse total": lambda data: column(data).sum(None, data.dtype),
    "segments": lambda data: oc.segment_sum(data, IDS),
    "unsorted": lambda data: oc.unsorted_segment_sum(data, IDS, 1),
    "sparse segments": lambda data: oc.segment_sum(column(data), IDS),
    "einsum": lambda data: np.einsum("i->", oc.asarray(data)),
}
PRODUCTS = {
    "dense": lambda a, b: oc.asarray(a) @ b,
    "matrices": lambda a, b: oc.matmul(np.tile(a, (6, 1)), np.tile(b, (6, 1)).T)[5, 5],
    "batch": lambda a, b: oc.matmul(np.tile(a, (2, 1, 1)), b)[1],
    "measured": lambda a, b: oc.sparse_matmul(a[None], b[:, None]),
    "sparse by dense": lambda a, b: column(a).T @ b,
    "dense by sparse": lambda a, b: oc.matmul(a, column(b)),
    "sparse result": lambda a, b: oc.matmul(column(a).T, column(b), sparse=True),
    "filled in": lambda a, b: oc.matmul(column(a).T, column(b), sparse=False),
    "rows": lambda a, b: np.vecdot(oc.asarray(np.stack([a, a])), np.stack([b, b]))[1],
    "sparse rows": lambda a, b: np.einsum("ij,ij->j", column(a), column(b)),
}


def assert_exact_or_refused(tensor, expected, dtype):
    for max_tile in (None, 1):
        if np.iinfo(dtype).min <= expected <= np.iinfo(dtype).max:
            result = dense(tensor.compute(max_tile=max_tile))
            assert (result.dtype, int(result.flat[-1])) == (dtype, expected)
        else:
            with pytest.raises(oc.OutcoreError, match=r"does not fit u?int\d+; convert"):
                tensor.compute(max_tile=max_tile)


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_is_exact_or_refused(name):
    for dtype, *data in [
        ("int8", 100, 100, 0),
        ("int8", 100, 100, -73),
        ("int64", 2**62, 2**62, 0),
        ("int64", TOP, TOP, -TOP),
        ("int64", -TOP, -1, -1),
        ("uint64", TOP, TOP, 1),
        ("uint64", TOP, TOP, 2),
    ]:
        assert_exact_or_refused(SUMS[name](np.array(data, dtype)), sum(data), dtype)


@pytest.mark.parametrize(
    "function",
    [
        in_own_dtype("prod"),
        lambda data: column(data).prod(None, data.dtype),
        lambda data: oc.segment_prod(data, IDS),
    ],
)
def test_a_product_of_elements_is_exact_or_refused(function):
    for data in [(2**32, 2**32, 5), (2**62, 2**62, 0), (2**31, -(2**31), 2), (2**31, 2**31, 2)]:
        assert_exact_or_refused(function(np.array(data)), data[0] * data[1] * data[2], "int64")


@pytest.mark.parametrize(
    ("function", "data", "last"),
    [
        (in_own_dtype("cumsum"), [2**62, 2**62 - 1, -TOP], 0),
        (lambda data: oc.unsorted_segment_cumsum(data, IDS, 1), [2**62, 2**62 - 1, -TOP], 0),
        (in_own_dtype("cumprod"), [2**31, 2**32 - 1, 0], 0),
        (lambda data: oc.segment_cumsum(data, IDS, exclusive=True), [TOP - 1, 1, 5], TOP),
    ],
)
def test_every_step_of_a_scan_must_fit(function, data, last):
    assert_exact_or_refused(function(np.array(data)), last, "int64")
    assert_exact_or_refused(function(np.add(data, [0, 1, 0])), 2**63, "int64")


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_matrix_product_is_exact_or_refused(name):
    for dtype, a, b in [
        ("int8", [100, 100, 0], [1, 1, 1]),
        ("int8", [100, -100, 127], [2, 2, 1]),
        ("int64", [TOP, TOP, -TOP], [1, 1, 1]),
        ("int64", [2**62, 1, 0], [1, 2**62 - 1, 2**62]),
        ("int64", [2**62, 1, 0], [1, 2**62, 0]),
        ("int64", [2**62 + 4, -(2**62), 0], [2**62, 2**62, 0]),  # Floats round this to zero too.
        ("uint64", [2**32, 1, 0], [2**32 - 1, 2**32 - 1, 0]),
        ("uint64", [2**32, 1, 0], [2**32 - 1, 2**32, 0]),
    ]:
        tensor = PRODUCTS[name](np.array(a, dtype), np.array(b, dtype))
        assert_exact_or_refused(tensor, sum(map(int.__mul__, a, b)), dtype)


@pytest.mark.parametrize("wrap", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("wider", ["int64", "float64"])
def test_the_remedy_for_a_gram_matrix_works(wrap, wider):
    g = oc.asarray(wrap(np.ones((200, 7), "int8")))
    with pytest.raises(oc.OutcoreError, match=f"matmul: a value does not fit int8.*'{wider}'"):
        (g.T @ g).compute(threads=2, max_tile=4)
    g = g.astype(wider)
    assert (dense((g.T @ g).compute(threads=2, max_tile=4)) == 200).all()


def test_other_ops_that_add_or_multiply():
    x = oc.asarray(np.int8([127, -128]))
    for tensor in [
        oc.trace(np.diag([2**62, 2**62])),
        np.outer(x, x),
        np.dot(x, np.int8(2)),
        np.ptp(x),
        oc.asarray([2**32]).sum(dtype="int32"),
        oc.segment_sum([np.nan], [0], dtype="int32"),
    ]:
        with pytest.raises(oc.OutcoreError, match="does not fit"):
            tensor.compute()
    assert np.ptp(oc.asarray(np.int8([-1, -128]))).item() == 127


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_duplicates_in_a_sparse_matrix_do_not_wrap(dtype):
    def merge(values):
        places = np.zeros((2, len(values)), int)
        return oc.asarray(sp.coo_array((values, tuple(places)), shape=(1, 1))).item()

    top = np.iinfo(dtype).max
    with pytest.raises(oc.OutcoreError, match=f"duplicate entries whose sum does not fit {dtype}"):
        merge(np.array([top, 1], dtype))
    assert merge(np.array([top, 1], float)) == top + 1
    assert merge(np.array([top, 1, -1], dtype)) == top


def test_the_mean_of_integers_is_a_float():
    assert oc.segment_mean([1, 2], [0, 0]).compute().tolist() == [1.5]
    assert oc.unsorted_segment_mean(np.int8([127, 126]), [0, 0], 1).compute().tolist() == [126.5]
    assert oc.segment_mean([1, 2], [0, 0], dtype=int).compute().tolist() == [1]


def test_raw_ops_and_elementwise_arithmetic_wrap():
    x = np.int32([[2**30, 2**30]])
    assert oc.raw_ops.MatMul(a=x, b=np.int32([[1], [1]])).item() == -(2**31)
    assert oc.raw_ops.BatchMatMulV2(x=x, y=np.int32([[1, 1]]), adj_y=True).item() == -(2**31)
    assert oc.raw_ops.SegmentSum(data=x[0], segment_ids=[0, 0]).item() == -(2**31)
    assert oc.raw_ops.SegmentMean(data=[1, 2], segment_ids=[0, 0]).item() == 1
    assert (oc.asarray(x) * 2).compute().tolist() == (x * 2).tolist()


def test_workers_refuse_too(client):
    with pytest.raises(oc.OutcoreError, match="does not fit uint8"):
        oc.segment_sum(np.full(3, 200, "uint8"), IDS).compute(client=client)
