"""Statistics hold for entries of any size that their dtype can hold."""

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc

DATA = np.random.default_rng(0).uniform(-1, 1, (40, 3))
# Each statistic has the power of the scale by which it grows.
STATISTICS = {
    "norm": (np.linalg.norm, 1),
    "column norms": (lambda x: np.linalg.norm(x, axis=0), 1),
    "mean": (lambda x: x.mean(0), 1),
    "std": (lambda x: x.std(), 1),
    "column std": (lambda x: x.std(0, ddof=1), 1),
    "nanstd": (lambda x: np.nanstd(x, 0), 1),
    "average": (lambda x: np.average(x, 0, weights=abs(x) ** 0.5), 1),
    "corrcoef": (lambda x: np.corrcoef(x.T), 0),
    "var": (lambda x: x.var(0), 2),
    "nanvar": (lambda x: np.nanvar(x, 0), 2),
    "cov": (lambda x: np.cov(x.T), 2),
}


@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [
        *(("float64", power) for power in (-900, -500, -452, 448, 499, 600)),
        *(("float32", power) for power in (-110, -60, 63, 127)),
        ("complex128", -600),
    ],
)
@pytest.mark.parametrize("wrap", [np.asarray, sp.csr_array])
def test_a_statistic_scales_with_its_data(dtype, exponent, wrap):
    plain = (DATA + 1j * DATA[::-1] if dtype == "complex128" else DATA).astype(dtype)
    x, limits = oc.asarray(wrap(plain * 2.0**exponent)), np.finfo(dtype)
    tensors, expected = {}, {}
    for name, (function, power) in STATISTICS.items():
        is_held = limits.minexp + 8 < power * exponent < limits.maxexp - 3 * ("norm" in name)
        if is_held and (name != "average" or exponent > -600):
            tensors[name] = function(x)
            expected[name] = function(plain.astype(np.result_type(dtype, float)))
    (results,) = oc.compute(tensors, max_tile=16, threads=2)
    for name, result in results.items():
        unscaled = result / 2.0 ** (STATISTICS[name][1] * exponent)
        np.testing.assert_allclose(unscaled, expected[name], rtol=500 * limits.eps, err_msg=name)


def test_columns_of_any_scales_stand_side_by_side():
    scales = np.array([1e-200, 1, 1e200])
    x = oc.asarray(DATA * scales)
    std, norm, correlations = oc.compute(x.std(0), np.linalg.norm(x, axis=0), np.corrcoef(x.T))
    np.testing.assert_allclose(std / scales, DATA.std(0))
    np.testing.assert_allclose(norm / scales, np.linalg.norm(DATA, axis=0))
    np.testing.assert_allclose(correlations, np.corrcoef(DATA.T))


def test_a_variance_fits_although_the_sum_of_squares_does_not():
    x = oc.asarray(2.0**511 * np.tile([-1, 1], 20))
    assert oc.compute(x.var(), np.nanvar(x)) == (2.0**1022, 2.0**1022)


def test_small_deviations_of_tiny_entries():
    x = oc.asarray(2.0**-500 * (1 + 2.0**-50 * np.array([-1, 1])))
    assert x.std().item() == 2.0**-550


def test_nan_and_inf_still_spread():
    x = oc.asarray([[np.nan, np.inf, 0], [1e300, 1, 0]])
    norm, std = oc.compute(np.linalg.norm(x, axis=0), x.std(0))
    np.testing.assert_array_equal([norm, std], [[np.nan, np.inf, 0], [np.nan, np.nan, 0]])


@pytest.mark.integration
def test_a_long_sum_of_products_stays_in_range():
    x = np.broadcast_to(oc.asarray([-2e150, 2e150]), (2**25, 2)).reshape(1, -1)
    np.testing.assert_allclose(oc.compute(np.cov(x), x.var()), 4e300, rtol=1e-6)
