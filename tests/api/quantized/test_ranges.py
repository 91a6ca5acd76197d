"""Ranges by axis and by block, and products of quantized matrices."""

import json
import pickle

import numpy as np
import pytest

import outcore as oc
from helpers import random

GROUPINGS = [(0, None), (1, None), (-1, None), (0, 2), (1, 4), (2, 3), (2, 100)]


def values_of(q, **options):
    return oc.dequantize(q).compute(**options)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("axis", "block"), [(0, None), (1, None), (0, 2), (1, 4)])
def test_each_group_is_quantized_as_it_would_be_alone(axis, block, dtype, rng):
    x = random(rng, (3, 6), "float32") * np.float32([[1e-6], [0], [50]])
    q = oc.quantize(x, axis=axis, block_size=block, dtype=dtype)
    codes, values = oc.compute(q, oc.dequantize(q), max_tile=3)
    coding = {"mode": q.mode, "narrow_range": q.narrow_range, "ensure_minimum_range": 0}
    assert (q.mode, q.narrow_range) == (
        ("SCALED", True) if dtype == "int8" else ("MIN_FIRST", False)
    )
    for group in np.ndindex(q.min_range.shape):
        key = [slice(None)] * 2 if block is None else list(group)
        key[axis] = slice(group[axis] * block, (group[axis] + 1) * block) if block else group[0]
        part = x[*key]
        alone = oc.quantize(part, part.min(), part.max(), dtype, **coding)
        np.testing.assert_array_equal(codes[*key], alone.compute())
        np.testing.assert_array_equal(values[*key], values_of(alone))
        assert abs(values[*key] - part).max() <= abs(part).max() / 250


REARRANGEMENTS = [
    *(lambda x: x.T, lambda x: x.mT, lambda x: np.moveaxis(x, 0, 2), np.flip, np.copy),
    *(lambda x: x[1], lambda x: x[1, -2, 3], lambda x: x[..., -1], lambda x: x[None, :, 5]),
    *(
        lambda x: x[2:, 4:7, 3:],
        lambda x: x[1:, 1::2, 1:5],
        lambda x: x[:0],
        lambda x: x[1, :, 1::2],
        lambda x: x[[4, 0], 1:, 1:],
        lambda x: x[[3, -4, 3]],
    ),
    *(
        lambda x: x[1, [8, -1, 0]],
        lambda x: x[..., np.arange(7) % 3 == 1],
        lambda x: x[:, None].T[2],
    ),
    *(lambda x: np.expand_dims(x, (0, 2)), lambda x: x[:1, :, 2:3].squeeze()),
]


@pytest.mark.parametrize(("axis", "block"), GROUPINGS)
def test_ranges_follow_their_elements(axis, block, rng):
    q = oc.quantize(random(rng, (5, 9, 7)), axis=axis, block_size=block).persist()
    values = values_of(q)
    results = oc.compute(*(oc.dequantize(op(q)) for op in REARRANGEMENTS))
    for op, result in zip(REARRANGEMENTS, results, strict=True):
        np.testing.assert_array_equal(result, op(values), strict=True)
    np.testing.assert_array_equal(values_of(pickle.loads(pickle.dumps(q))), values)


@pytest.mark.parametrize("block", [None, 2])
def test_what_would_mix_up_ranges_is_refused(block, rng):
    q = oc.quantize(random(rng, (4, 4, 4)), axis=2, block_size=block)
    np.testing.assert_array_equal(values_of(q.reshape(2, 8, 4)), values_of(q).reshape(2, 8, 4))
    for op in (
        *(np.ravel, lambda x: x.reshape(4, 16), lambda x: np.take(x, [1]), lambda x: x * x),
        *(lambda x: np.broadcast_to(x, (2, 4, 4, 4)), lambda x: x[np.ix_([0], [1])], oc.requantize),
    ):
        with pytest.raises(oc.OutcoreError, match="dequantize"):
            op(q)


@pytest.mark.parametrize(("axis", "block"), [(1, None), (0, 4)])
def test_a_store_keeps_the_ranges_in_a_format_that_old_readers_refuse(axis, block, rng, tmp_path):
    q = oc.quantize(random(rng, (9, 9)), axis=axis, block_size=block, dtype="int8")
    for stored in oc.save(q, tmp_path / "q"), oc.open(tmp_path / "q"):
        assert (stored.axis, stored.block_size) == (axis, block)
        np.testing.assert_array_equal(values_of(stored), values_of(q))
    assert (
        json.loads((tmp_path / "q/zarr.json").read_text())["attributes"]["outcore"]["format"] == 3
    )


def test_bad_ranges_are_refused(tmp_path):
    x = np.ones((2, 3))
    many = oc.QuantizedTensor(oc.eye(2000, dtype="uint8"), 0, 1, axis=0, block_size=1)
    for call, text in [
        (lambda: oc.quantize(x, block_size=2), "needs an axis"),
        (lambda: oc.quantize(x, axis=2), "out of bounds"),
        (lambda: oc.quantize(x, axis=0, block_size=0), "block_size"),
        (lambda: oc.quantize(x, [0, 0], [1, 1], axis=1), r"shape \(3,\)"),
        (lambda: oc.quantize(x * np.nan, axis=0).compute(), "NaN"),
        (lambda: oc.save(many, tmp_path / "q"), "4,000,000 ranges"),
    ]:
        with pytest.raises(oc.OutcoreError, match=text):
            call()


@pytest.mark.parametrize("rows", [1, 3, 17, 70])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_float_rows_times_weights(rows, is_transposed, rng):
    a, w = random(rng, (rows, 1100), "float32"), random(rng, (1100, 203), "float32")
    for axis, block, max_tile in [
        (None, None, None),
        (0, None, 190),
        (1, None, None),
        (0, 20, 190),
        (1, 20, 190),
    ]:
        q = oc.quantize(w.T if is_transposed else w, axis=axis, block_size=block, dtype="int8")
        codes, *bounds = oc.compute(q, q.min_range, q.max_range)
        q = oc.QuantizedTensor(codes, *bounds, q.mode, q.narrow_range, axis=axis, block_size=block)
        q = q.T if is_transposed else q
        result = oc.quantized_matmul(a, q).compute(max_tile=max_tile)
        assert result.dtype == "float32"
        np.testing.assert_allclose(result, a.astype(float) @ values_of(q), rtol=0, atol=3e-4)


def test_batches_strided_weights_and_the_gradient(rng):
    q = oc.QuantizedTensor(rng.integers(-9, 9, (20, 14), "int8"), -1, 2, "MIN_COMBINED")[::2, ::-2]
    a, values = oc.asarray(random(rng, (2, 3, 10), "float32")), values_of(q)
    product = oc.quantized_matmul(a, q)
    np.testing.assert_allclose(product.compute(), a.compute() @ values, atol=1e-5)
    (gradient,) = oc.grad(product.sum(), [a])
    np.testing.assert_allclose(gradient.compute()[1, 2], values.sum(1), atol=1e-5)


@pytest.mark.parametrize(("a_axis", "b_axis"), [(None, None), (0, None), (None, 1), (0, 1)])
def test_two_quantized_matrices_multiply_exactly(a_axis, b_axis, rng):
    a = oc.quantize(random(rng, (13, 1201)), axis=a_axis)
    b = oc.quantize(random(rng, (1201, 35)), axis=b_axis, dtype="int8", mode="SCALED")
    steps = (a.max_range - a.min_range).compute() / 255
    zeros = -np.round(a.min_range.compute() / steps).reshape(-1, 1)
    product = oc.quantized_matmul(a, b)
    np.testing.assert_array_equal(product.compute(), (a.compute() - zeros) @ b.compute())
    np.testing.assert_allclose(values_of(product), values_of(a) @ values_of(b), rtol=0, atol=3e-4)


def test_a_product_that_is_not_one_exact_sum_is_refused():
    full = oc.QuantizedTensor(np.full((1, 40_000), 255, "uint8"), 0, 1)
    assert oc.quantized_matmul(full[:, :33_025], full.T[:33_025]).item() == 33_025 * 255**2
    with pytest.raises(oc.OutcoreError, match="does not fit qint32"):
        oc.quantized_matmul(full, full.T).compute()
    by_row = oc.quantize(np.eye(3), axis=0)
    with pytest.raises(oc.OutcoreError, match="b has ranges along the summed axis"):
        oc.quantized_matmul(by_row, by_row)


@pytest.mark.parametrize("axis", [None, 0])
def test_a_product_whose_range_overflows_is_refused(axis):
    def square(value):
        codes = oc.quantize([[value], [value]], axis=axis, dtype="int8")
        return oc.dequantize(oc.quantized_matmul(codes, codes.T)).compute()

    np.testing.assert_allclose(square(1e16), np.full((2, 2), 1e32), rtol=1e-5)
    with pytest.raises(oc.OutcoreError, match="range does not fit float32"):
        square(1e18)
