import json
import sys

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc


@pytest.fixture
def ax():
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


def cells(ax):
    return ax.images[0].get_array().filled(0)


def block_means(matrix, height, width):
    rows, columns = range(0, matrix.shape[0], height), range(0, matrix.shape[1], width)
    return [[matrix[i : i + height, j : j + width].mean() for j in columns] for i in rows]


@pytest.mark.parametrize("max_tile", [None, 2, 17])
@pytest.mark.parametrize("dtype", ["float64", "int8", "complex64", "bool", "bfloat16"])
def test_cells_are_block_means(ax, dtype, max_tile):
    tensor = oc.asarray(np.random.default_rng(0).integers(-99, 99, (47, 33)), dtype)
    values = tensor.compute()
    values = (abs(values) if dtype == "complex64" else values).astype(float)
    assert tensor.plot(ax, size=10, max_tile=max_tile) is ax
    np.testing.assert_allclose(cells(ax), block_means(values, 5, 4), atol=1e-12)


@pytest.mark.parametrize("density", [0, 0.05, 0.9])
@pytest.mark.parametrize("max_tile", [None, 13])
def test_a_sparse_product_shows_its_share_of_non_zeros(ax, density, max_tile):
    matrix = sp.random_array((47, 33), density=density, rng=0, format="csr")
    tensor = oc.asarray(matrix)
    (tensor @ tensor.T).plot(ax, size=10, max_tile=max_tile)
    np.testing.assert_allclose(cells(ax), block_means((matrix @ matrix.T).toarray() != 0, 5, 5))
    ax.figure.draw_without_rendering()


@pytest.mark.parametrize("max_tile", [None, 3])
def test_a_matrix_that_is_stored_by_columns_is_drawn_the_right_way_up(ax, max_tile):
    matrix = sp.random_array((33, 47), density=0.3, rng=0, format="csr")
    for tensor in oc.asarray(matrix).T, oc.asarray(matrix.toarray() != 0).T:
        tensor.plot(ax, size=10, max_tile=max_tile)
        np.testing.assert_allclose(cells(ax), block_means(matrix.T.toarray() != 0, 5, 4))
        ax.images[0].remove()


def test_a_huge_sparse_matrix_is_never_dense(ax):
    oc.eye(2_000_000, sparse=True).plot(ax, size=100, memory="200MiB")
    np.testing.assert_allclose(cells(ax), np.eye(100) / 20_000)


def test_a_file_larger_than_the_budget_is_read_once(ax, tmp_path):
    np.save(tmp_path / "a.npy", np.ones((2001, 2003)))
    tensor = oc.open(tmp_path / "a.npy")
    tensor.plot(ax, memory="16MiB", report=tmp_path / "run.json")
    report = json.loads((tmp_path / "run.json").read_text())
    assert report["measured"]["bytes_read"] == tensor.nbytes
    assert report["planned"]["peak_memory"] <= 16 * 2**20
    np.testing.assert_allclose(cells(ax), 1)


def test_plotting_on_a_cluster(ax, client):
    oc.tril(np.ones((200, 200))).plot(ax, size=2, client=client)
    np.testing.assert_allclose(cells(ax), [[0.505, 0], [1, 0.505]])


def test_what_cannot_be_plotted_is_refused(monkeypatch):
    for shape in ((3,), (0, 3), (2, 2, 2)):
        with pytest.raises(oc.OutcoreError, match="expected a matrix"):
            oc.asarray(np.ones(shape)).plot()
    with pytest.raises(oc.OutcoreError, match="size is 0"):
        oc.eye(2).plot(size=0)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"pip install .*\[plot\]"):
        oc.eye(2).plot()
