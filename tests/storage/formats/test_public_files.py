"""Public data files, which are kept beside the repository, against their known properties."""

import numpy as np
import pytest
import scipy.io
from direct_imports import import_to

from helpers import DATA
from outcore.base.regions import whole
from outcore.storage.files.locate import locate
from outcore.storage.formats.registry import open_data
from outcore.storage.triplets.loading import load_entries

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data files are absent")


@pytest.mark.parametrize(
    ("name", "shape", "stored", "logdet"),
    [
        ("bcsstk01.mtx", (48, 48), 400, 818.9775299),
        ("1138_bus.mtx", (1138, 1138), 4054, 4240.821185),
        ("bcsstk13.mtx", (2003, 2003), 83883, 38330.04462),
        ("mhd1280b.mtx", (1280, 1280), 22778, -7960.333714),
        ("west0479.mtx", (479, 479), 1910, None),
        ("dwt_992.mtx", (992, 992), 16744, None),
        ("illc1033.mtx.gz", (1033, 320), 4732, None),
        ("10x_v3_matrix.mtx.gz", (507, 1107), 23866, None),
    ],
)
def test_matrix_market_files(tmp_path, name, shape, stored, logdet):
    entries = open_data(locate(DATA / name))
    expected = scipy.io.mmread(DATA / name, spmatrix=False)
    store = import_to(tmp_path / "a", entries, 2**20, 3000, 300)
    for found in load_entries(entries), store.read(whole(shape)):
        assert (found.shape, found.nnz, found.dtype) == (shape, stored, expected.dtype)
        assert (found != expected).nnz == 0
    if logdet is not None:
        pivots = np.linalg.cholesky(found.toarray()).diagonal().real
        assert 2 * np.log(pivots).sum() == pytest.approx(logdet, rel=1e-9)


def test_the_least_squares_problem():
    a = load_entries(open_data(locate(DATA / "illc1033.mtx.gz"))).toarray()
    b = load_entries(open_data(locate(DATA / "illc1033_rhs1.mtx.gz")))
    assert np.linalg.norm(a @ np.linalg.lstsq(a, b)[0] - b) == pytest.approx(0.7521578687)


@pytest.mark.parametrize("name", ["pbmc68k_reduced.h5ad", "pbmc68k_reduced.zarr.zip"])
def test_anndata_opens_x_by_default(name):
    source = open_data(locate(DATA / name))
    block = source.read(whole((700, 765)))
    assert (source.shape, block.dtype) == ((700, 765), np.float32)
    assert block.std() == pytest.approx(1, abs=0.1)  # the genes are standardized


def test_anndata_sparse_elements():
    import h5py

    path = DATA / "pbmc68k_reduced.h5ad"
    raw = load_entries(open_data(locate(path), "raw/X"))
    with h5py.File(path) as file:
        parts = tuple(file[f"raw/X/{name}"][:] for name in ("data", "indices", "indptr"))
    assert raw.nnz == 174400
    assert (raw != type(raw)(parts, shape=(700, 765))).nnz == 0
    assert load_entries(open_data(locate(path), "obsp/connectivities")).nnz == 9992
    counts = load_entries(open_data(locate(DATA / "pbmc68k_reduced.zarr.zip"), "layers/counts"))
    assert (counts.dtype, counts.nnz, counts.sum(), counts.max()) == ("int32", 174400, 486651, 259)
