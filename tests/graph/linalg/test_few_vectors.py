"""A large matrix that meets a few vectors is read once, in the order in which it is stored."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from declared_reads import check_declarations

import outcore as oc
from outcore.graph.core.needs import CACHED_BYTES
from outcore.storage.formats.flat import FlatFile


@pytest.fixture
def pieces(monkeypatch):
    """The blocks that are read from files."""
    blocks, read = [], FlatFile.read

    def record(*arguments):
        blocks.append(block := read(*arguments))
        return block

    monkeypatch.setattr(FlatFile, "read", record)
    return blocks


def save(folder, array):
    np.save(folder / "x.npy", array)
    return oc.open(folder / "x.npy")


@check_declarations()
@pytest.mark.parametrize("shape", [(400_007, 3), (40, 25_001), (1100, 1001)])
@pytest.mark.parametrize("order", "CF")
def test_products(tmp_path, pieces, shape, order):
    rng = np.random.default_rng(0)
    x = np.asarray(rng.integers(-9, 9, shape), float, order=order)
    tensor = save(tmp_path, x)
    for count in (1, 2):
        left, right = (
            rng.integers(9, size=(count, shape[0])),
            rng.integers(9, size=(shape[1], count)),
        )
        for product in (lambda x: x @ right, lambda x: left @ x, lambda x: (x + 1).T @ left.T):  # noqa: B023
            pieces.clear()
            np.testing.assert_array_equal(product(tensor).compute(threads=2), product(x))
            assert sum(each.size for each in pieces) == x.size
            assert max(each.nbytes for each in pieces) <= CACHED_BYTES


@check_declarations()
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_solves(tmp_path, pieces, dtype):
    rng = np.random.default_rng(0)
    matrix = (rng.random((700, 700)) + 700 * np.eye(700)).astype(dtype)
    tensor = save(tmp_path, matrix)
    for lower, shape, max_tile in itertools.product([True, False], [700, (700, 3)], [None, 200]):
        pieces.clear()
        rhs = rng.random(shape)
        solution = oc.solve_triangular(tensor, rhs, lower).compute(max_tile=max_tile)
        np.testing.assert_allclose(solution, scipy.linalg.solve_triangular(matrix, rhs, 0, lower))
        assert max(map(len, pieces)) <= 128
        assert sum(each.size for each in pieces) < 0.6 * matrix.size


def test_a_zero_pivot_is_named(tmp_path):
    tensor = save(tmp_path, np.diag(np.arange(700.0) - 333))
    with pytest.raises(np.linalg.LinAlgError, match="333"):
        oc.solve_triangular(tensor, np.ones(700), lower=False).compute()


def test_a_stored_vector_is_not_fetched_whole_for_each_piece(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "uint8", (200_000, 5_000))
    x = oc.open(tmp_path / "x.npy")
    plan = oc.plan(x.astype("float32").T @ np.ones(200_000, "float32"), memory="512MiB")
    assert plan.bytes_read < 1.1 * x.size
