"""The substitute that a refusal of a NumPy function names gives NumPy's answer."""

import re

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc
from helpers import positive_definite

A = positive_definite(np.random.default_rng(0), 6)


def follow_advice(call, **names):
    with pytest.raises(oc.OutcoreError) as refusal:
        call()
    advice = re.search(r"; use ([^;]*\))", str(refusal.value))[1]
    return eval(advice, {"oc": oc, "np": np, **names})


@pytest.mark.parametrize("function", [np.sort, np.argsort, np.fft.fft, np.fft.ifft])
@pytest.mark.parametrize(("wrap", "keywords"), [(np.asarray, {}), (sp.csr_array, {"axis": 0})])
def test_a_function_of_lines(function, wrap, keywords):
    x = oc.asarray(wrap(A))
    result = follow_advice(lambda: function(x, **keywords), x=x)
    np.testing.assert_allclose(result.compute(max_tile=4), function(A, **keywords))


def test_mapping_is_not_advised_where_it_would_hold_everything():
    for call in (lambda x: np.argsort(x[0]), lambda x: np.sort(x, axis=None)):
        with pytest.raises(oc.OutcoreError, match=r"tensor; call \.compute\(\) first"):
            call(oc.asarray(A))


@pytest.mark.parametrize(
    ("function", "pick", "expected"),
    [
        (np.linalg.inv, lambda found: found, np.linalg.inv(A)),
        (np.linalg.det, lambda found: found[0] * np.exp(found[1]), np.linalg.det(A)),
        (np.linalg.svdvals, lambda found: found[1], np.linalg.svdvals(A)[:2]),
        (np.linalg.eigvalsh, lambda found: found[0].max(), np.linalg.eigvalsh(A)[-1]),
        (np.add.accumulate, lambda found: found, A.cumsum(0)),
        (np.multiply.accumulate, lambda found: found, A.cumprod(0)),
    ],
)
def test_other_functions(function, pick, expected):
    x = oc.asarray(A)
    found = follow_advice(lambda: function(x), x=x, a=x, k=2, axis=0)
    np.testing.assert_allclose(pick(found).compute(), expected, rtol=1e-6)


@pytest.mark.parametrize("matrix", [A[:3], A[:, [0, 1, 1]]])
def test_the_pseudoinverse_of_any_matrix(matrix):
    x, y = oc.asarray(matrix), np.ones(len(matrix))
    found = follow_advice(lambda: np.linalg.pinv(x), x=x, y=y)
    np.testing.assert_allclose(found.compute(), np.linalg.pinv(matrix) @ y)


def test_a_url_in_place_of_a_tensor_shows_no_secret():
    with pytest.raises(oc.OutcoreError, match=r"'http://127\.0\.0\.1/a\.npy' is not a tensor"):
        oc.cholesky("http://me:PASSWORD@127.0.0.1/a.npy?sig=SECRET")
