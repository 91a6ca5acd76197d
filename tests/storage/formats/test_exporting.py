import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import zarr

import outcore as oc
from helpers import BFLOAT16
from outcore.base.errors import InvalidArgumentError
from outcore.storage.files.locate import locate
from outcore.storage.formats.anndata.csr import write_anndata_csr
from outcore.storage.formats.matrix_market.write import write_matrix_market
from outcore.storage.formats.numpy.npz_writing import write_sparse_npz
from outcore.storage.formats.registry import open_data
from outcore.storage.triplets.loading import load_entries


@pytest.fixture
def store(tmp_path_factory):
    def save(a, max_tile=50):
        oc.save(a, path := tmp_path_factory.mktemp("tiles") / "a.zarr", max_tile=max_tile)
        return open_data(locate(path))

    return save


def sample(dtype, shape=(60, 130)):
    random = np.random.default_rng(0)
    a = random.random(shape) * 100 * (random.random(shape) < 0.4)
    return (a - 1j * a / 3 if np.dtype(dtype).kind == "c" else a).astype(dtype)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "i1", "u8", "?"])
def test_matrix_market_round_trip_is_exact(tmp_path, store, dtype, sparse):
    a, path = sample(dtype), tmp_path / ("a.mtx.gz" if sparse else "a.mtx")
    write_matrix_market(store(sp.csr_array(a) if sparse else a), locate(path), 1, sparse, sparse)
    for found in load_entries(open_data(locate(path))), scipy.io.mmread(path, spmatrix=False):
        np.testing.assert_array_equal(found.toarray() if sparse else found, a)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "a",
    [
        np.array([[np.nan, np.inf, -np.inf], [-0.0, 5e-324, 1.7976931348623157e308]]),
        np.array([[2**63 - 1, -(2**63)]]),
        np.array([[2**64 - 1]], np.uint64),
        np.array([[1.5, -3e38]], BFLOAT16),
        np.empty((0, 3)),
    ],
)
def test_extreme_values_survive(tmp_path, a):
    oc.save(a, tmp_path / "a.mtx")
    found = load_entries(open_data(locate(tmp_path / "a.mtx")))
    assert (found.shape, found.tobytes()) == (a.shape, a.astype(found.dtype).tobytes())


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("shape", [(60, 130), (2500, 3), (3, 4000), (4, 0)])
def test_anndata_reads_the_csr_group(tmp_path, store, sparse, shape):
    anndata = pytest.importorskip("anndata")
    a = sample("f4", shape)
    source = store(sp.csr_array(a) if sparse else a, max(shape) // 3)
    write_anndata_csr(source, locate(tmp_path / "a.zarr"), 1)
    theirs = anndata.io.read_elem(zarr.open_group(tmp_path / "a.zarr", mode="r"))
    for found in theirs, load_entries(open_data(locate(tmp_path / "a.zarr"))):
        assert found.has_canonical_format
        np.testing.assert_array_equal(found.toarray(), a, strict=True)


def test_only_matrices_are_exported(tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"shape is \(3,\)"):
        oc.save(np.ones(3), tmp_path / "a.mtx")


def test_long_rows_and_empty_tiles_are_listed_in_order(tmp_path, store):
    a = sample("f8", (1300, 4000)) * np.isin(np.arange(1300), [2, 3, 1299])[:, None]
    a[:, 3200:], a[7, 3999] = 0, 5
    expected = sp.csr_array(a)
    expected.data[:9] = 0  # Zeros that are stored are kept.
    source = store(expected, 400)
    write_sparse_npz(source, locate(tmp_path / "a.npz"), 1)
    write_matrix_market(source, locate(tmp_path / "a.mtx"), 1, False, True)
    listed = scipy.io.mmread(tmp_path / "a.mtx")
    for found in listed, sp.load_npz(tmp_path / "a.npz").tocoo():
        np.testing.assert_array_equal(found.coords, expected.tocoo().coords)
        np.testing.assert_array_equal(found.data, expected.data)


@pytest.mark.parametrize("shape", [(5000, 7), (7, 5000), (300, 300)])
def test_a_dense_matrix_is_listed_by_columns(tmp_path, shape):
    a = sample("f4", shape)
    oc.save(a, tmp_path / "a.mtx", memory="1MiB", max_tile=max(shape) // 2, threads=1)
    np.testing.assert_array_equal(scipy.io.mmread(tmp_path / "a.mtx"), a)
