import numpy as np
import pytest

from outcore.kernels.dense import blas, triangular


def well_conditioned(rng, size, dtype):
    half = rng.normal(size=(size, 8)) + (1j * rng.normal(size=(size, 8)) if "x" in dtype else 0)
    return half @ half.conj().T / 100 + np.eye(size)


def nearly_singular(rng, size, dtype):
    points = np.sort(rng.random(size))
    jitter = 1000 * size * np.finfo(dtype).eps
    return np.exp(-(np.subtract.outer(points, points) ** 2)) + jitter * np.eye(size)


@pytest.mark.parametrize(
    ("matrix_of", "dtype", "inverts"),
    [
        *((well_conditioned, dtype, True) for dtype in ("float32", "float64", "complex128")),
        (nearly_singular, "float64", False),
    ],
)
def test_only_well_conditioned_blocks_are_inverted(matrix_of, dtype, inverts, monkeypatch):
    rng, calls, trmm = np.random.default_rng(0), [], blas.trmm
    monkeypatch.setattr(blas, "trmm", lambda *a, **k: calls.append(trmm(*a, **k)))
    scales = 2.0 ** rng.integers(-10, 10, (256, 1))  # which change neither accuracy nor choice
    lower = (scales * np.linalg.cholesky(matrix_of(rng, 256, dtype))).astype(dtype)
    b = rng.normal(size=(800, 256)).astype(dtype) @ lower.conj().T
    x = b.copy()
    triangular.divide_by_adjoint(x, lower)
    assert bool(calls) == inverts
    bound = 16 * np.finfo(dtype).eps * (abs(x) @ abs(lower).T)
    assert (abs(x @ lower.conj().T - b) <= bound).all()


@pytest.mark.parametrize("matrix_of", [well_conditioned, nearly_singular])
def test_a_large_tile_is_factored_to_rounding(matrix_of):
    matrix = matrix_of(np.random.default_rng(0), 1600, "float64")
    lower = matrix.copy()
    assert triangular.factor(lower) == 0
    assert abs(lower @ lower.T - matrix).max() < 1e-14


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("size", [1, 2, 300, 513])
def test_factoring_a_view_zeroes_its_upper_triangle_and_nothing_around_it(dtype, size):
    matrix = well_conditioned(np.random.default_rng(0), size, dtype).astype(dtype)
    around = np.pad(np.where(np.tri(size), matrix, np.nan), 1, constant_values=7)
    assert triangular.factor(around[1:-1, 1:-1]) == 0
    expected = np.pad(np.linalg.cholesky(matrix), 1, constant_values=7)
    np.testing.assert_allclose(around, expected, atol=1e-5)


@pytest.mark.parametrize("value", [-1, 0, np.nan, np.inf])
@pytest.mark.parametrize("row", [0, 127, 300, 511, 700])
def test_the_first_bad_pivot_is_named(row, value):
    matrix = well_conditioned(np.random.default_rng(0), 1024, "float64")
    matrix[row, row], matrix[row + 9, row + 9] = value, -1
    assert triangular.factor(matrix) == row + 1


@pytest.mark.parametrize("value", [1, np.nan])
@pytest.mark.parametrize(
    ("places", "rows"),
    [([], 0), ([(2, 3)], 3), ([(2, 0)], 3), ([(1, 3), (4, 0)], 5), ([(5, 3)], 6)],
)
def test_only_rows_of_zeros_are_trimmed(places, rows, value):
    block = np.zeros((6, 4))
    for place in places:
        block[place] = value
    assert triangular.used_rows(block) == rows
