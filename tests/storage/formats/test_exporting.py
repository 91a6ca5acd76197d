import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import zarr

from helpers import BFLOAT16
from outcore.base.errors import InvalidArgumentError
from outcore.storage.files.locate import locate
from outcore.storage.formats.anndata.csr import write_anndata_csr
from outcore.storage.formats.in_memory.arrays import MemoryArray, MemorySparse
from outcore.storage.formats.matrix_market.write import write_matrix_market
from outcore.storage.formats.registry import open_data
from outcore.storage.triplets.loading import load_entries


def sample(dtype, shape=(60, 130)):
    random = np.random.default_rng(0)
    a = random.random(shape) * 100 * (random.random(shape) < 0.4)
    return (a - 1j * a / 3 if np.dtype(dtype).kind == "c" else a).astype(dtype)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "i1", "u8", "?"])
def test_matrix_market_round_trip_is_exact(tmp_path, dtype, sparse):
    a, path = sample(dtype), tmp_path / ("a.mtx.gz" if sparse else "a.mtx")
    source = MemorySparse(sp.csr_array(a), most=40) if sparse else MemoryArray(a)
    write_matrix_market(source, locate(path), 1, compress=sparse)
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
    write_matrix_market(MemoryArray(a), locate(tmp_path / "a.mtx"), 1, compress=False)
    found = load_entries(open_data(locate(tmp_path / "a.mtx")))
    assert (found.shape, found.tobytes()) == (a.shape, a.astype(found.dtype).tobytes())


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("shape", [(60, 130), (2500, 3), (4, 0)])
def test_anndata_reads_the_csr_group(tmp_path, sparse, shape):
    anndata = pytest.importorskip("anndata")
    a = sample("f4", shape)
    source = MemorySparse(sp.csr_array(a), most=40) if sparse else MemoryArray(a)
    write_anndata_csr(source, locate(tmp_path / "a.zarr"), 1)
    theirs = anndata.io.read_elem(zarr.open_group(tmp_path / "a.zarr", mode="r"))
    for found in theirs, load_entries(open_data(locate(tmp_path / "a.zarr"))):
        assert found.has_canonical_format
        np.testing.assert_array_equal(found.toarray(), a, strict=True)


def test_only_matrices_are_exported(tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"shape \(3,\)"):
        write_matrix_market(MemoryArray(np.ones(3)), locate(tmp_path / "a.mtx"), 1, False)
