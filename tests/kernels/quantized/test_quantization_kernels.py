import subprocess
import sys

import numpy as np
import pytest
from numpy import float32, float64
from numpy.testing import assert_array_equal

from helpers import BFLOAT16
from outcore.base.dtypes import QUANTIZED
from outcore.base.errors import InvalidArgumentError
from outcore.kernels.quantized import ops as q

pytestmark = pytest.mark.filterwarnings("error")

RANGES = [tuple(map(float32, pair)) for pair in [(-1, 1), (-0.7, 0.7), (0, 255), (-3.3, 11.9)]]
OPTIONS = {
    "dtype": np.dtype("uint8"),
    "mode": "MIN_FIRST",
    "round_mode": "HALF_AWAY_FROM_ZERO",
    "narrow_range": False,
    "ensure_minimum_range": 0.01,
}


def rounded(values):
    whole = np.trunc(values)
    return whole + np.sign(values) * (np.abs(values - whole) >= 0.5)


def zero_code(lo, hi):
    return -int(rounded(float64(lo) * (256 / (float64(hi - lo) * (256 / 255)))))


def random_codes(shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((), ()),
        ((70001,), (70001,)),
        ((70001,), ()),
        ((300, 301), (301,)),
        ((300, 301), (300, 1)),
        ((5, 1), (1, 7)),
        ((3, 1, 2000), (4, 1)),
        ((3, 70001), (3, 1)),
        ((0, 3), (3,)),
    ],
)
def test_mul_broadcasts_into_any_output(x_shape, y_shape):
    x, y = random_codes(x_shape, "uint8"), random_codes(y_shape, "uint8", 1)
    far = float32(1000), float32(1000.001)  # Its products wrap.
    for x_range, y_range in [RANGES[:2], RANGES[2:], (far, far)]:
        wide = (x.astype("i8") - zero_code(*x_range)) * (y.astype("i8") - zero_code(*y_range))
        expected = np.asarray(wide).astype(np.int32)
        assert_array_equal(q.quantized_mul(x, y, *x_range, *y_range), expected, strict=True)
        out = np.empty((*expected.shape, 2), np.int32)[..., 1]
        assert q.quantized_mul(y, x, *y_range, *x_range, out=out) is out
        assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", QUANTIZED.values(), ids=QUANTIZED)
@pytest.mark.parametrize("mode", q.MODES)
def test_quantize_follows_the_formulas(dtype, mode):
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    options = OPTIONS | {"dtype": dtype, "mode": mode}
    for lo, hi in RANGES:
        ties = np.arange(-300, 300, dtype=float32) + 0.5
        spread = np.random.default_rng(0).uniform(lo - 1, hi + 1, 5000).astype(float32)
        values = np.concatenate([spread, ties, np.nextafter(ties, 0), [lo, hi]])[::-1]
        scale = float32((highest - lowest) / float64(hi - lo))
        if mode == "MIN_FIRST":
            codes = rounded(values * scale) - (rounded(lo * scale) - float32(lowest))
            codes = np.minimum(codes, 2147483520)
        elif mode == "MIN_COMBINED":
            steps = (np.clip(values, lo, hi) - lo) * scale
            codes = rounded(steps + float32(lowest)) if lowest else np.trunc(steps + 0.5)
        else:
            scale = min(float32(lowest) / lo if lowest and lo else np.inf, float32(highest) / hi)
            codes = rounded(np.clip(values, *q.quantize_range(lo, hi, **options)) * scale)
        expected = np.clip(codes.astype(float64), lowest, highest).astype(dtype)
        assert_array_equal(q.quantize(values, lo, hi, **options), expected, strict=True)


def test_scaled_ties_and_narrow_range():
    options = OPTIONS | {"dtype": np.dtype("int8"), "mode": "SCALED", "narrow_range": True}
    values = float32([-np.inf, -2.5, 0.49999997, 0.5, 1.5, np.inf])
    assert q.quantize(values, -127, 127, **options).tolist() == [-127, -3, 0, 1, 2, 127]
    options["round_mode"] = "HALF_TO_EVEN"
    assert q.quantize(values, -127, 127, **options).tolist() == [-127, -2, 0, 0, 2, 127]


def test_quantize_range_holds_zero_and_has_a_width():
    assert q.quantize_range(2, 3, **OPTIONS) == (0, 3)
    assert q.quantize_range(0, 0, **OPTIONS) == (0, float32(0.01))


@pytest.mark.parametrize("dtype", QUANTIZED.values(), ids=QUANTIZED)
def test_dequantize_follows_the_formulas(dtype):
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    codes = random_codes((40, 50), dtype).T
    real = codes.astype(float32)
    for lo, hi in RANGES:
        step = float32(float64(hi - lo) / (highest - lowest))
        expected = {
            "MIN_COMBINED": (real - lowest) * ((hi - lo) / float32(highest - lowest)) + lo,
            "MIN_FIRST": (rounded(lo / step) * step - lowest * step) + real * step,
            "SCALED": real * max(lo / lowest if lowest else 0, hi / highest),
        }
        for mode, values in expected.items():
            actual = q.dequantize(codes, lo, hi, mode=mode, narrow_range=False, dtype=float32)
            assert_array_equal(actual, values, strict=True)
        short = q.dequantize(codes, lo, hi, mode="MIN_COMBINED", narrow_range=False, dtype=BFLOAT16)
        assert_array_equal(short, expected["MIN_COMBINED"].astype(BFLOAT16), strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_requantized_product_is_within_a_step_of_the_real_one(dtype):
    x, y = random_codes(4000, "uint8"), random_codes(4000, "uint8", 1)
    z, bounds = q.quantized_mul(x, y, 0, 2.55, -1.28, 1.27), q.product_range(0, 2.55, -1.28, 1.27)
    lo, hi = q.requantization_range(z.min(), z.max(), *bounds)
    exact = (x / 100) * (y / 100 - 1.28)
    np.testing.assert_allclose([lo, hi], [exact.min(), exact.max()], atol=0.03)
    codes = q.requantize(z, *bounds, lo, hi, dtype=dtype)
    values = q.dequantize(codes, lo, hi, mode="MIN_FIRST", narrow_range=False, dtype=float32)
    np.testing.assert_allclose(values, exact, atol=1.5 * (hi - lo) / 255)
    assert (q.requantize(z, *bounds, 0, 0, dtype=dtype) == np.iinfo(dtype).min).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: q.product_range(1, 1, 0, 1), "quantized_mul: min_x is 1.0 and max_x is 1.0"),
        (lambda: q.product_range(0, 1, 0, np.nan), "max_y is nan"),
        (lambda: q.product_range(0, np.inf, 0, 1), "max_x is inf"),
        (lambda: q.product_range(np.zeros(1), 1, 0, 1), "pass scalars"),
        (lambda: q.quantize_range(2, 1, **OPTIONS), r"quantize: the range is \[2.0, 1.0\]"),
        (lambda: q.quantize_range(0, 1, **OPTIONS | {"mode": "x"}), "MIN_FIRST or SCALED"),
        (lambda: q.quantize_range(0, 1, **OPTIONS | {"round_mode": "HALF_TO_EVEN"}), "round_mode"),
        (lambda: q.requantize_range(1, 2), "0 or less"),
        (lambda: q.requantize_range(0, -1), "no less than the minimum"),
        (lambda: q.requantize(np.ones(1, "i4"), -1, 1, 0, 1e-20, dtype="u1"), "too narrow"),
        (lambda: q.quantized_mul(np.ones(2, "u1"), np.ones(3, "u1"), 0, 1, 0, 1), "broadcast"),
        (lambda: q.quantized_mul(np.ones(2, "i1"), np.ones(2, "u1"), 0, 1, 0, 1), "x is int8"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call()


def test_ranges_need_no_numba():
    code = """
import sys
from outcore.kernels.quantized import ops as quantization
from outcore.kernels.dense import small_cholesky
quantization.requantization_range(0, 9, *quantization.product_range(0, 1, 0, 1))
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
