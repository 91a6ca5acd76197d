import numpy as np
import pytest

from outcore.base.dtypes import LINALG
from outcore.base.errors import InvalidArgumentError
from outcore.kernels.dense.small_cholesky import LARGEST, factor_batch

pytestmark = pytest.mark.filterwarnings("error")
each_dtype = pytest.mark.parametrize("dtype", LINALG, ids=str)


def definite(batch, n, dtype):
    rng = np.random.default_rng(n)
    m = rng.normal(size=(batch, n, n))
    if dtype.kind == "c":
        m = m + 1j * rng.normal(size=m.shape)
    return (m @ m.conj().mT / max(n, 1) + np.eye(n)).astype(dtype)


def assert_factors(out, a):
    tolerance = 50 * np.finfo(a.dtype).eps
    np.testing.assert_allclose(out, np.linalg.cholesky(a), rtol=tolerance, atol=tolerance)
    assert not np.triu(out, 1).any()
    assert not np.diagonal(out, axis1=1, axis2=2).imag.any()


@each_dtype
@pytest.mark.parametrize("n", [0, 1, 2, 3, 4, 5, 6, 7, 8, 13, LARGEST - 1, LARGEST])
@pytest.mark.parametrize("batch", [0, 1, 16, 37])
def test_matches_numpy_and_stays_inside_out(dtype, n, batch):
    a = definite(batch, n, dtype)
    a.flags.writeable = False
    padded = np.full((batch + 2, n, n), 7, dtype)
    assert factor_batch(a, padded[1:-1]).tolist() == [0] * batch
    assert_factors(padded[1:-1], a)
    assert (padded[[0, -1]] == 7).all()


@each_dtype
def test_only_the_lower_triangle_counts_in_any_layout(dtype):
    a = definite(20, 7, dtype)
    noisy = np.where(np.tri(7, dtype=bool), a, np.nan)
    if dtype.kind == "c":
        noisy.imag[:, range(7), range(7)] = np.nan
    for view in (noisy, np.asfortranarray(noisy), np.repeat(noisy, 2, axis=2)[:, :, ::2]):
        out = np.empty(a.shape, dtype)
        assert not factor_batch(view, out).any()
        assert_factors(out, a)


@each_dtype
def test_a_failure_names_its_pivot_and_spares_its_neighbours(dtype):
    a = definite(19, 6, dtype)
    a[0, 0, 0], a[3, 4, 4], a[7, 2, 1], a[8, 5, 5], a[18, 3, 0] = 0, -1, np.nan, np.inf, np.inf
    out = np.empty_like(a)
    info = factor_batch(a, out)
    assert {i: pivot for i, pivot in enumerate(info) if pivot} == {0: 1, 3: 5, 7: 3, 8: 6, 18: 4}
    assert_factors(out[info == 0], a[info == 0])
    failed = out[info != 0]
    for part in (failed.real, failed.imag) if dtype.kind == "c" else (failed,):
        assert (np.isnan(part) == np.tri(6, dtype=bool)).all()
        assert not np.triu(part, 1).any()


def test_a_mismatched_output_is_refused():
    with pytest.raises(InvalidArgumentError, match="C-contiguous"):
        factor_batch(np.ones((3, 2, 2)), np.empty((2, 2, 2)))
