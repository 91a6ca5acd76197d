import numpy as np
import pytest

from outcore.kernels import blas, triangular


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
