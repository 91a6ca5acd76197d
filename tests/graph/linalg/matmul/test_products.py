"""What products read and store, as the real planner lays them out."""

import numpy as np
import pytest
import scipy.sparse as sp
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


def unwritten(path, shape, chunks, dtype="float64"):
    zarr.create_array(path, shape=shape, chunks=chunks, dtype=dtype)
    return oc.open(path)


def relate(genotypes):
    p = genotypes.mean(0) / 2
    z = (genotypes - 2 * p) / np.sqrt(2 * p * (1 - p))
    return z @ z.T


def test_a_tall_chunked_operand_is_read_once_and_not_copied(tmp_path):
    x = unwritten(tmp_path / "x", (20_000_000, 500), (20_000, 500))
    y = unwritten(tmp_path / "y", (20_000_000, 10), (100_000, 10))
    plan = oc.plan(x.T @ y, memory="16GiB", threads=8)
    assert plan.bytes_read <= 1.1 * (x.nbytes + y.nbytes)
    assert plan.bytes_written < x.nbytes / 1000


def test_standardized_int8_is_evaluated_again_and_not_stored_as_float64(tmp_path):
    genotypes = unwritten(tmp_path / "g", (50_000, 500_000), (1000, 10_000), "int8")
    plan = oc.plan(relate(genotypes), memory="16GiB", threads=8)
    assert all(stage.shape != genotypes.shape for stage in plan.stages)
    assert plan.bytes_read <= 700 * 2**30


def test_the_means_of_a_flat_file_add_little_to_its_reads(tmp_path):
    np.lib.format.open_memmap(tmp_path / "g.npy", "w+", "int8", (50_000, 500_000))
    plan = oc.plan(relate(oc.open(tmp_path / "g.npy")), memory="16GiB", threads=8)
    # The product passes over the file 28 times, and the means take one more pass.
    assert plan.bytes_read <= 1.07 * 29 * 50_000 * 500_000


def test_means_copied_into_small_slabs_give_the_right_product(tmp_path, monkeypatch):
    monkeypatch.setattr("outcore.graph.linalg.matmul.broadcasts._LARGE_ELEMENTS", 1)
    array = np.random.default_rng(0).integers(0, 3, (1024, 4200), "int8")
    result = relate(oc.asarray(array))
    assert ("copy", (1, 4200)) in [(each.name, each.shape) for each in oc.plan(result).stages]
    np.testing.assert_allclose(oc.save(result, tmp_path / "z").compute(), relate(array), atol=1e-8)


def test_a_wide_sparse_matrix_is_multiplied_slowly_rather_than_refused(tmp_path):
    a = oc.save(sp.random_array((1000, 10**7), density=4e-5, rng=0), tmp_path / "a")
    np.lib.format.open_memmap(tmp_path / "w.npy", "w+", "float64", (10**7, 32))
    plan = oc.plan(a @ oc.open(tmp_path / "w.npy"), memory="26MiB", threads=2)
    assert plan.peak_memory <= 26 * 2**20


def test_slabs_within_a_chunk_give_the_right_product(tmp_path, monkeypatch):
    monkeypatch.setattr("outcore.scheduling.lowering.find_wasteful", lambda *_: {})
    array = np.random.default_rng(0).integers(0, 3, (600, 8000), "int8")
    result = relate(chunked(tmp_path / "g", array, (300, 2000)))
    options = {"memory": "24MiB", "threads": 1}
    assert oc.plan(result, **options).bytes_written < 2 * result.nbytes + array.nbytes
    np.testing.assert_allclose(result.compute(**options), relate(array), atol=1e-8)


def test_one_full_row_of_a_sparse_result_does_not_cut_the_other_rows():
    n = 200_000
    a = sp.vstack([sp.csr_array(np.ones((1, n))), sp.eye_array(n - 1, n)], format="csr")
    result, options = oc.asarray(a) @ oc.asarray(a), {"memory": "256MiB", "threads": 2}
    assert oc.plan(result, **options).stages[-1].tile[1] == n
    assert (result.compute(**options).to_scipy_sparse() != a @ a).nnz == 0
