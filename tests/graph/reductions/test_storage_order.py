"""Reductions and scans read a file in long runs, whichever way it is laid out."""

import numpy as np
import pytest
import scipy.sparse as sp
from declared_reads import check_declarations

import outcore as oc
from outcore.storage.files import local

EXPRESSIONS = {
    "sum": lambda x: x.sum(),
    "chain": lambda x: (abs(x - 3) ** 2).mean(0),
    "shared pass": lambda x: x.max(1) - x.min(1),
    "deviation": lambda x: x.T.std(1),
    "mask": lambda x: x[np.arange(600) % 3 > 0].mean(0),
    "position": lambda x: x[1:].argmax(1),
}


@pytest.fixture
def requests(monkeypatch):
    offsets, read_at = [], local.read_at
    monkeypatch.setattr(
        local, "read_at", lambda *given: offsets.append(given[2]) or read_at(*given)
    )
    return offsets


def draw(folder, order):
    x = np.asarray(np.random.default_rng(0).integers(9, size=(600, 2001)), float, order=order)
    np.save(folder / "x.npy", x)
    return x, oc.open(folder / "x.npy")


@check_declarations()
@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.parametrize("order", "CF")
def test_reductions(tmp_path, requests, name, order):
    x, tensor = draw(tmp_path, order)
    np.testing.assert_allclose(EXPRESSIONS[name](tensor).compute(), EXPRESSIONS[name](x), 1e-12)
    assert len(requests) < 50


@check_declarations()
@pytest.mark.parametrize(("order", "axis"), [("C", 1), ("F", 0)])
def test_scans_along_the_stored_axis(tmp_path, requests, order, axis):
    x, tensor = draw(tmp_path, order)
    np.testing.assert_array_equal(np.cumsum(tensor, axis).compute(), np.cumsum(x, axis))
    assert len(requests) < 50
    weights = np.arange(x.size, dtype=float).reshape(x.shape)
    (gradient,) = oc.grad((np.cumsum(tensor, axis) * weights).sum(), tensor)
    expected = np.flip(np.flip(weights, axis).cumsum(axis), axis)
    np.testing.assert_array_equal(gradient.compute(), expected)


def test_a_scan_along_rows_still_notices_overflow():
    with pytest.raises(oc.OutcoreError, match="cumsum: a value does not fit"):
        np.cumsum(oc.asarray(np.full((3, 4), 2**62)), 1).compute()


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint64", "bool"])
def test_sparse_lines_that_are_empty_or_full(dtype):
    x = np.array([[0, 0, 0], [-3, -1, -2], [0, 0, 0], [0, 7, 1], [0, 0, 0]])
    x = np.where(x == 1, np.nan, x) if dtype == "float32" else abs(x) if dtype == "uint64" else x
    x = x.astype(dtype)
    tensor = oc.asarray(sp.csr_array(x))
    for function in (np.sum, np.max, np.min):
        for max_tile in (None, 2):
            for found in (function(tensor, 1), function(tensor.T, 0)):
                np.testing.assert_array_equal(found.compute(max_tile=max_tile), function(x, 1))
