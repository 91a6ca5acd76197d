"""What products read and store, as the real planner lays them out."""

import numpy as np
import pytest
import zarr

import outcore as oc
from helpers import random


def chunked(path, array, chunks):
    zarr.create_array(path, data=array, chunks=chunks, compressors=None)
    return oc.open(path)


@pytest.mark.parametrize(
    ("product", "dtype"),
    [
        (lambda x: x @ x.T, "float64"),
        (lambda x: np.sin(x).T @ np.sin(x), "float64"),
        (lambda x: x.conj() @ x.T, "complex64"),
    ],
)
def test_the_two_sides_of_a_symmetric_product_share_one_copy(product, dtype, tmp_path):
    array = random(np.random.default_rng(0), (600, 1500), dtype)
    result, options = product(chunked(tmp_path / "x", array, array.shape)), {"memory": "128MiB"}
    stages = oc.plan(result, threads=2, **options).stages
    assert sum(sorted(stage.shape) == [600, 1500] for stage in stages) <= 1
    expected = product(array)
    tolerance = 100 * np.finfo(dtype).eps * abs(expected).max()
    np.testing.assert_allclose(result.compute(threads=2, **options), expected, atol=tolerance)


def test_a_gram_matrix_of_one_tile_waits_for_its_operand(tmp_path):
    x = chunked(tmp_path / "x", np.ones((100_000, 5)), (10_000, 5))
    gram = oc.save(x.T @ x, tmp_path / "gram", memory="16MiB", threads=2)
    np.testing.assert_array_equal(gram.compute(), np.full((5, 5), 100_000))
