"""What is particular to each op, beyond the contract suite."""

import errno
import hashlib

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse as sp
import sparse
import zarr

import outcore as oc
from helpers import dense, keep_quick, positive_definite, random
from outcore.graph.core import cost
from outcore.storage.tiles.dense import DenseStore


@pytest.mark.parametrize("kind", ["C", "F", "big_endian", "memmap", "bin", "zarr2", "zarr3"])
def test_constants_are_read_as_stored_and_left_alone(kind, rng, tmp_path, client):
    array, path = random(rng, (41, 30)), tmp_path / "a.npy"
    np.save(
        path, array.astype(">f8" if kind == "big_endian" else "f8", "F" if kind == "F" else "C")
    )
    if kind.startswith("zarr"):
        zarr.create_array(tmp_path / "z", data=array, chunks=(9, 13), zarr_format=int(kind[-1]))
        tensor = oc.open(tmp_path / "z")
    elif kind == "bin":
        tensor = oc.immutable_const(path, "float64", array.shape, offset=128)
    else:
        tensor = oc.asarray(np.load(path, mmap_mode="r+")) if kind == "memmap" else oc.open(path)

    def contents():
        files = sorted(each for each in tmp_path.rglob("*") if each.is_file())
        return [(each, hashlib.sha256(each.read_bytes()).digest()) for each in files]

    before = contents()
    result = oc.cholesky(oc.add_diagonal(tensor[:30], 50.0)).compute(client=client, max_tile=16)
    np.testing.assert_allclose(result, np.linalg.cholesky(array[:30] + 50 * np.eye(30)))
    assert contents() == before
    assert "upload" not in [stage.name for stage in oc.plan(tensor + 1, workers=2).stages]


def test_a_huge_file_is_read_only_where_it_is_needed(tmp_path):
    with open(tmp_path / "huge.bin", "wb") as file:
        file.seek(100 * 2**30 - 8)
        file.write(np.float64(7).tobytes())
    corner = oc.immutable_const(tmp_path / "huge.bin", "float64", (102_400, 2**17))[-2:, -2:]
    assert oc.plan(corner).bytes_read == 32
    np.testing.assert_array_equal(corner.compute(memory="8MiB"), [[0, 0], [0, 7]])


@pytest.mark.parametrize("max_tile", [None, 7])
def test_cholesky_names_the_matrix_and_the_pivot(max_tile, rng):
    batch = positive_definite(rng, 23, batch=(2, 3))
    batch[1, 2, 19, 19] = -1
    with pytest.raises(np.linalg.LinAlgError, match=r"index \(1, 2\).*pivot 20 "):
        oc.cholesky(batch)[0, 0].compute(max_tile=max_tile)
    masked = oc.raw_ops.Cholesky(input=batch).compute(max_tile=max_tile)
    np.testing.assert_array_equal(masked[1, 2], np.tril(np.full((23, 23), np.nan)))
    np.testing.assert_allclose(masked[0], np.linalg.cholesky(batch[0]))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_cholesky_refuses_what_is_not_finite_below_the_diagonal_only(bad, rng):
    matrix = positive_definite(rng, 20)
    expected = np.linalg.cholesky(matrix)
    matrix[3, 15] = bad
    np.testing.assert_allclose(oc.cholesky(matrix).compute(max_tile=7), expected)
    with pytest.raises(oc.OutcoreError, match="pivot 16"):
        oc.cholesky(matrix.T).compute(max_tile=7)


def test_a_million_small_matrices_are_a_few_tasks():
    batch = np.broadcast_to(oc.eye(8), (10**6, 8, 8))
    assert oc.plan(oc.cholesky(batch), memory="512MiB", workers=2).tasks <= 32


def test_cholesky_partials_for_a_wide_cluster_give_the_same_factor(rng, monkeypatch):
    monkeypatch.setattr(
        cost, "FLOPS_PER_SECOND", 1e3
    )  # Small tiles now take as long as large ones.
    matrix, options = positive_definite(rng, 150), {"max_tile": 8, "threads": 40}
    assert "cholesky_partial" in [
        stage.name for stage in oc.plan(oc.cholesky(matrix), **options).stages
    ]
    result = oc.cholesky(matrix).compute(**options)
    np.testing.assert_allclose(result, np.linalg.cholesky(matrix), atol=1e-13)


def test_a_block_sparse_factor_costs_only_its_fill(rng, tmp_path):
    blocks = sp.block_diag([sp.coo_array(positive_definite(rng, 16))] * 10, format="lil")
    blocks[150, 3] = 0.01
    factor = oc.save(oc.cholesky(blocks), tmp_path / "out", max_tile=16)
    assert len([path for path in (tmp_path / "out" / "c").rglob("*") if path.is_file()]) == 11
    np.testing.assert_allclose(factor.compute(), np.linalg.cholesky(blocks.toarray()), atol=1e-14)


@pytest.mark.parametrize("max_tile", [None, 1, 2, 3])
def test_tiling_never_turns_a_finite_product_into_nan(max_tile):
    data = np.float32([[0, 0], [1, 1], [1e30, np.inf], [1e30, 1]])
    result = oc.segment_prod(data, [0, 0, 0, 0]).compute(max_tile=max_tile)
    np.testing.assert_array_equal(result, [[0, np.nan]])


@pytest.mark.parametrize("max_tile", [None, 4, 5])
@pytest.mark.parametrize("function", [oc.segment_prod, oc.segment_cumsum])
def test_every_descent_of_the_ids_is_caught(function, max_tile):
    for row in range(1, 20):
        ids = np.arange(2, 22)
        ids[row] -= 2
        with pytest.raises(oc.OutcoreError, match="sorted"):
            function(np.ones(20), ids)[:1].compute(max_tile=max_tile)


def test_few_rows_into_very_many_segments(tmp_path):
    ids = np.arange(10**5) * 1000 + 999
    products = oc.segment_prod(np.full(10**5, 2, "int8"), ids)
    assert products.shape == (10**8,)
    assert products.sum().compute(memory="32MiB") == 10**8 + 10**5


def test_ids_may_be_computed(rng):
    ids = np.cumsum(oc.asarray(np.arange(50) % 3 == 0))
    result = oc.segment_sum(np.ones(50), ids).compute(max_tile=7)
    np.testing.assert_array_equal(result, [0, *[3] * 16, 2])


@pytest.mark.parametrize("kernel", keep_quick(["compiled", "pydata"], ["compiled"]))
def test_both_sparse_kernels_take_both_libraries_arrays(kernel, rng):
    a = sp.random_array((30, 40), density=0.03, rng=rng)
    b = random(rng, (40, 5))
    products = oc.sparse_matmul(sparse.COO(a), b), oc.sparse_matmul(a, a, transpose_b=True)
    first, second = oc.compute(*products, sparse_kernel=kernel, max_tile=16)
    assert isinstance(first, np.ndarray)
    assert isinstance(second, sparse.GCXS)
    np.testing.assert_allclose(first, a @ b)
    np.testing.assert_allclose(second.todense(), (a @ a.T).toarray())


def test_a_scipy_array_with_duplicates_is_not_modified():
    matrix = sp.csr_array(([1.0, 2.0, 4.0], [2, 0, 2], [0, 3]), shape=(1, 3))
    np.testing.assert_array_equal(dense(oc.asarray(matrix).compute()), [[2, 0, 5]])
    assert matrix.indices.tolist() == [2, 0, 2]


def test_a_product_that_fills_in_is_planned_as_dense():
    n = 50_000
    column = oc.asarray(sp.coo_array((np.ones(n), (np.arange(n), np.zeros(n, int))), shape=(n, n)))
    plan = oc.plan(column @ column.T, memory="512MiB", workers=2)
    assert plan.peak_memory < 512 * 2**20
    assert plan.stages[-1].bytes_written >= 8 * n * n
    with pytest.raises(oc.BudgetError, match=r"oc\.save"):
        (column @ column.T).compute(memory="512MiB")


def test_a_small_gram_matrix_uses_every_worker():
    tall = np.broadcast_to(oc.asarray(np.ones(64)), (10**7, 64))
    assert (
        max(stage.tasks for stage in oc.plan(tall.T @ tall, workers=8, memory="1GiB").stages) >= 8
    )


@pytest.mark.integration
def test_more_than_2_to_the_33_columns(tmp_path):
    columns = np.array([5, 2**33 + 9, 2**34 - 1])
    wide = sp.csr_array(([1.0, 2.0, 3.0], columns, [0, 2, 3]), shape=(2, 2**34))
    stored = oc.save(oc.asarray(wide) * 2, tmp_path / "wide")
    np.testing.assert_array_equal(stored.compute().indices, columns)
    np.testing.assert_array_equal(stored.sum(1).compute(), [6, 6])
    np.testing.assert_array_equal(
        dense(stored[:, 2**33 + 8 : 2**33 + 10].compute()), [[0, 4], [0, 0]]
    )
    np.testing.assert_array_equal(dense((stored @ stored.T).compute()), [[20, 0], [0, 36]])


@pytest.mark.parametrize("densifying", [np.exp, lambda x: x + 1, lambda x: 1 / x, np.asarray])
def test_nothing_densifies_silently(densifying):
    with pytest.raises(oc.OutcoreError, match="todense"):
        densifying(oc.eye(3, sparse=True))


@pytest.mark.parametrize("tiles", [1, 5])
@pytest.mark.integration
def test_products_of_the_public_matrices(tiles, data):
    for path in sorted(data.glob("*.mtx*")):
        expected, tensor = scipy.io.mmread(path, spmatrix=False), oc.open(path)
        options = {"max_tile": None if tiles == 1 else max(tensor.shape) // tiles}
        vector = np.linspace(1, 2, tensor.shape[1])
        products = oc.compute(tensor.T @ tensor, tensor @ vector, **options)
        for result, wanted in zip(
            products, (expected.T @ expected, expected @ vector), strict=True
        ):
            wanted = dense(wanted)
            np.testing.assert_allclose(dense(result), wanted, atol=1e-12 * abs(wanted).max())


@pytest.mark.parametrize(
    ("name", "key"),
    [("pbmc68k_reduced.h5ad", "raw/X"), ("pbmc68k_reduced.zarr.zip", "layers/counts")],
)
@pytest.mark.parametrize("max_tile", [None, 100])
def test_products_of_anndata_elements(name, key, max_tile, data):
    tensor = oc.open(data / name, key).astype("float64")
    matrix = tensor.compute().to_scipy_sparse()
    assert (matrix.shape, matrix.nnz) == ((700, 765), 174_400)
    gram = (tensor.T @ tensor).compute(max_tile=max_tile)
    np.testing.assert_allclose(dense(gram), (matrix.T @ matrix).toarray())


def test_quantizing_multiplying_and_dequantizing_is_one_pass(rng, tmp_path):
    np.save(tmp_path / "w.npy", random(rng, (300, 200), "float32"))
    weights = oc.open(tmp_path / "w.npy")
    result = oc.dequantize(oc.quantize(weights, -5, 5) * oc.quantize(np.ones(200), 0, 1))
    plan = oc.plan(result)
    assert (len(plan.stages), plan.bytes_read) == (1, weights.nbytes)
    np.testing.assert_allclose(result.compute(), weights.compute(), atol=0.05)


@pytest.mark.parametrize("bounds", [(), (-4, 4)])
def test_a_quantized_tensor_keeps_its_range_in_a_store(bounds, rng, tmp_path):
    original = oc.quantize(random(rng, (9, 8)), *bounds, dtype="qint8", mode="SCALED").T
    oc.save(original, tmp_path / "q")
    opened = oc.open(tmp_path / "q")
    np.testing.assert_array_equal(*oc.compute(oc.dequantize(opened), oc.dequantize(original)))
    with pytest.raises(oc.OutcoreError, match="range"):
        oc.save(original, tmp_path / "q.npy")
    with pytest.raises(oc.OutcoreError, match="MIN_FIRST"):
        oc.quantized_mul(opened, opened)
    with pytest.raises(oc.OutcoreError, match="dequantize"):
        opened + 1


def test_a_kernel_matrix_is_never_stored():
    points = np.linspace(0, 1, 4000)
    kernel = oc.add_diagonal(oc.pairwise(lambda a, b: np.exp(-abs(a[:, None] - b)), points), 1)
    plan = oc.plan(oc.logdet(oc.cholesky(kernel)), kernel @ points, memory="64MiB")
    assert {stage.name for stage in plan.stages if stage.shape == kernel.shape} <= {
        "cholesky",
        "cholesky_partial",
    }


def test_a_users_function_is_checked_and_cannot_change_its_input():
    def doubling(block):
        block *= 2
        return block

    with pytest.raises(oc.OutcoreError, match="shape"):
        oc.map_blocks(np.sum, np.ones(4)).compute()
    with pytest.raises(ValueError, match="read-only"):
        oc.map_blocks(doubling, np.ones(4), dtype="float64").compute()
    squared = oc.map_blocks(lambda block: block**2, 3 * oc.eye(9, sparse=True))
    np.testing.assert_array_equal(squared.compute(max_tile=4).todense(), 9 * np.eye(9))


@pytest.mark.parametrize("workers", [1, 2, 100])
def test_a_band_is_cut_into_two_tiles_a_column_on_any_cluster(workers):
    band = sp.diags_array([-1.0, 3, -1], offsets=[-500, 0, 500], shape=(512 * 40, 512 * 40))
    plan = oc.plan(oc.cholesky(band), workers=workers, memory="512MiB")
    assert plan.stages[-1].tiles == 2 * 40 - 1


def test_a_chain_of_banded_tiles_resumes_after_a_failed_commit(tmp_path, monkeypatch):
    band = sp.diags_array([-1.0, 3, -1], offsets=[-90, 0, 90], shape=(3000, 3000))
    factor, write, written = oc.cholesky(band), DenseStore.write, []
    assert oc.plan(factor).tasks < oc.plan(factor).stages[-1].tiles

    def failing_once(store, coord, block):
        written.append(coord)
        if len(written) == 4:
            raise OSError(errno.ENOSPC, "full")
        write(store, coord, block)

    monkeypatch.setattr(DenseStore, "write", failing_once)
    with pytest.raises(oc.JobStoppedError, match="full"):
        oc.save(factor, tmp_path / "out")
    result = oc.save(factor, tmp_path / "out").compute()
    assert len(written) == len(set(written)) + 1
    np.testing.assert_allclose(result, np.linalg.cholesky(band.toarray()), atol=1e-14)
