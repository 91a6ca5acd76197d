"""The quick routes for large blocks give NumPy's bits."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import outcore as oc

SPECIAL = [0.0, -0.0, 1.5, -2.25, np.inf, -np.inf, np.nan]


def draw(seed, shape, dtype):
    choices = [0, 1, -3, 100] if np.dtype(dtype).kind in "biu" else SPECIAL
    return np.random.default_rng(seed).choice(choices, shape).astype(dtype)


def assert_same_bits(function, *operands):
    tensors = (oc.asarray(each) if isinstance(each, np.ndarray) else each for each in operands)
    with np.errstate(all="ignore"):
        found, expected = function(*tensors).compute(), function(*operands)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", ml_dtypes.bfloat16, "f4", "f8", "c8"])
def test_where(dtype):
    x, mask = draw(0, (70, 90), dtype), draw(1, (70, 90), bool)
    for other in (0, -0.0, np.nan, 7, True, 1j, draw(2, 90, dtype), draw(3, (70, 1), "f4")):
        assert_same_bits(np.where, mask, x, other)
        assert_same_bits(np.where, draw(4, 90, "f4"), other, np.asfortranarray(x))
    assert_same_bits(np.where, mask, 1, 0.0)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_broadcasts_over_short_and_long_rows(dtype):
    for (rows, columns), order in itertools.product([(2000, 3), (9, 600)], "CF"):
        x = np.asarray(draw(0, (rows, columns), dtype), order=order)
        for other in (draw(1, columns, dtype), draw(2, (rows, 1), "i2")):
            assert_same_bits(lambda a, b: (a / b) < b, x, other)
        for bound in (0, -0.0, 1.5, np.nan):
            assert_same_bits(np.maximum, x, bound)
            assert_same_bits(np.minimum, bound, x)
        assert_same_bits(lambda a: a**2, x)


@pytest.mark.parametrize("function", [np.isnan, np.isinf, np.isfinite, np.signbit, np.negative])
def test_a_tile_that_is_one_column_of_the_result(function):
    x = np.random.default_rng(0).choice([1.5, -2, np.inf, np.nan], (300, 264))[:, :257]
    for each in (x, np.asfortranarray(x), x[:, :8].copy()[:, :1]):
        joined = np.concatenate([function(oc.asarray(each))] * 2, 1)
        np.testing.assert_array_equal(joined.compute(), np.tile(function(each), 2))
        np.testing.assert_array_equal(
            function(oc.asarray(each)).compute(max_tile=256), function(each)
        )
