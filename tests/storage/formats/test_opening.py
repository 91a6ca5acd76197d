import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from direct_imports import import_to

from helpers import BFLOAT16
from outcore.base import errors
from outcore.base.regions import Grid, boxes, index, whole
from outcore.storage.files.locate import locate
from outcore.storage.formats.registry import open_data
from outcore.storage.tiles import metadata
from outcore.storage.tiles.layout import Layout
from outcore.storage.triplets.loading import load_entries

DENSE = np.random.default_rng(0).normal(size=(60, 46))
MATRIX = sp.random_array((60, 46), density=0.6, rng=0, format="csr")


@pytest.fixture(params=["local", "remote"])
def reach(request, tmp_path):
    """Turns a path into a location, through a copy in fsspec's memory store if remote."""
    memory, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"

    def remote(path):
        memory.put(str(path), f"{root}/{path.name}", recursive=True)
        return locate(f"memory://{root}/{path.name}")

    yield locate if request.param == "local" else remote
    if memory.exists(root):
        memory.rm(root, recursive=True)


def assert_holds(source, expected):
    packed = pickle.dumps(source)
    assert len(packed) < 2000
    source = pickle.loads(packed)
    assert (source.shape, source.dtype) == (expected.shape, expected.dtype)
    regions = [whole(source.shape), *boxes(whole(source.shape), (37,) * expected.ndim)]
    with ThreadPoolExecutor(3) as pool:
        for region, block in zip(regions, pool.map(source.read, regions), strict=True):
            np.testing.assert_array_equal(block, expected[index(region)], strict=True)
    assert source.fingerprint() == source.fingerprint()


def write_csr(group, matrix, **changes):
    group.attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": list(matrix.shape)})
    create = group.create_dataset if isinstance(group, h5py.Group) else group.create_array
    for name in ("data", "indices", "indptr"):
        create(name, data=changes.get(name, getattr(matrix, name)), chunks=(40,))


@pytest.mark.parametrize(
    "options",
    [
        {"chunks": (7, 5)},
        {"chunks": (10, 8), "shards": (30, 16)},
        {"chunks": (100, 9), "zarr_format": 2, "order": "F", "dtype": ">f8"},
        {"chunks": (20, 20), "serializer": zarr.codecs.BytesCodec(endian="big")},
    ],
)
def test_foreign_zarr(tmp_path, reach, options):
    zarr.create_array(tmp_path / "a", shape=DENSE.shape, **{"dtype": "f8"} | options)[:] = DENSE
    source = open_data(reach(tmp_path / "a"))
    assert source.grain == options["chunks"]
    assert_holds(source, DENSE)


def test_a_zipped_folder_with_shards(tmp_path, reach):
    group = zarr.create_group(tmp_path / "a.zarr")
    group.create_array("deep/x", data=DENSE, chunks=(10, 8), shards=(30, 16))
    shutil.make_archive(tmp_path / "a.zarr", "zip", tmp_path, "a.zarr")
    assert_holds(open_data(reach(tmp_path / "a.zarr.zip")), DENSE)


@pytest.mark.parametrize("options", [{}, {"chunks": (7, 5), "compression": "gzip", "dtype": ">f8"}])
def test_hdf5(tmp_path, reach, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("deep/x", data=DENSE, **options)
        file["scalar"] = 2.5
        file["deep/cycle"] = file["deep"]
    location = reach(tmp_path / "a.h5")
    assert_holds(open_data(location, "/deep/x"), DENSE)
    assert_holds(open_data(location, "scalar"), np.array(2.5))
    with pytest.raises(errors.InvalidArgumentError, match="'scalar', 'deep/x'"):
        open_data(location)


def test_a_zarr_scalar_and_a_wrong_key(tmp_path):
    zarr.create_group(tmp_path / "a").create_array("s", shape=(), dtype="f8")[...] = 2.5
    assert_holds(open_data(locate(tmp_path / "a")), np.array(2.5))
    with pytest.raises(errors.InvalidArgumentError, match=r"no array at key 't'.*'s'"):
        open_data(locate(tmp_path / "a"), "t")


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_anndata_groups(tmp_path, reach, layout):
    matrix = MATRIX.asformat(layout)
    root = zarr.create_group(tmp_path / "a.zarr", attributes={"encoding-type": "anndata"})
    root.create_array("other", data=DENSE)
    write_csr(root.create_group("X"), matrix, indices=matrix.indices.astype("u1"))
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        write_csr(file.create_group("X"), matrix)
    for name in ("a.zarr", "a.h5ad"):
        entries = open_data(reach(tmp_path / name))
        store = import_to(tmp_path / f"{name}.out", entries, 1, 500)
        assert (store.read(whole(MATRIX.shape)) != MATRIX).nnz == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": MATRIX.indices + 1}, "is 46, outside 0 to 45"),
        ({"indices": MATRIX.indices - 1}, "is -1"),
        ({"indices": MATRIX.indices * 1.0}, "integers"),
        ({"indptr": MATRIX.indptr[:-1]}, "needs 61"),
        ({"indptr": MATRIX.indptr // 2}, "ends at"),
        ({"indptr": MATRIX.indptr[[0, 2, 1, *range(3, 61)]]}, "decreases at element 2"),
    ],
)
def test_broken_csr_is_refused(tmp_path, changes, message):
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        write_csr(file.create_group("X"), MATRIX, **changes)
    with pytest.raises(errors.FormatError, match=message):
        load_entries(open_data(locate(tmp_path / "a.h5ad")))


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_scipy_npz(tmp_path, reach, layout):
    matrix = MATRIX.tobsr((3, 2)) if layout == "bsr" else MATRIX.asformat(layout)
    sp.save_npz(tmp_path / "a.npz", matrix)
    assert (load_entries(open_data(reach(tmp_path / "a.npz"))) != MATRIX).nnz == 0


def test_pydata_npz(tmp_path):
    import sparse

    path, coo = tmp_path / "a.npz", sparse.COO.from_scipy_sparse(MATRIX)
    interleaved = sparse.COO(np.asfortranarray(coo.coords), coo.data, coo.shape, sorted=True)
    for array in coo, interleaved, *map(sparse.GCXS.from_scipy_sparse, (MATRIX, MATRIX.tocsc())):
        sparse.save_npz(path, array)
        assert (load_entries(open_data(locate(path))) != MATRIX).nnz == 0
    sparse.save_npz(path, sparse.full((2, 2), 1.0))
    with pytest.raises(errors.FormatError, match="fill value"):
        open_data(locate(path))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_plain_npz(tmp_path, reach, save):
    save(tmp_path / "a.npz", x=np.asfortranarray(DENSE), objects=np.array([{}]))
    location = reach(tmp_path / "a.npz")
    assert_holds(open_data(location, "x"), DENSE)
    with pytest.raises(errors.FormatError, match="pickled"):
        open_data(location, "objects")


def test_a_flipped_bit_in_an_npz_is_caught(tmp_path):
    sp.save_npz(tmp_path / "a.npz", MATRIX, compressed=False)
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[data.index(MATRIX.data[900].tobytes())] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(errors.FormatError, match="CRC"):
        load_entries(open_data(locate(tmp_path / "a.npz")))


def test_a_rechunked_store_is_still_bfloat16(tmp_path):
    a = DENSE.astype(BFLOAT16)
    layout = Layout(Grid.regular(a.shape, a.shape), BFLOAT16)
    store = metadata.new_store(locate(tmp_path / "a"), layout, "job")
    store.prepare()
    store.write((0, 0), a)
    metadata.finish(store)
    original = zarr.open_array(tmp_path / "a", mode="r")
    zarr.create_array(
        tmp_path / "b", data=original[:], chunks=(9, 9), attributes=dict(original.attrs)
    )
    assert_holds(open_data(locate(tmp_path / "b")), a)
    assert open_data(locate(tmp_path), "a").fingerprint() == "job"


def test_a_zipped_sparse_store_is_not_read_as_bytes(tmp_path):
    sp.save_npz(tmp_path / "a.npz", MATRIX)
    import_to(tmp_path / "a", open_data(locate(tmp_path / "a.npz")), 1, 999)
    shutil.make_archive(tmp_path / "a", "zip", tmp_path / "a")
    with pytest.raises(errors.FormatError, match="unzip"):
        open_data(locate(tmp_path / "a.zip"))


def test_changes_to_a_zarr_array_are_noticed(tmp_path):
    array = zarr.create_array(tmp_path / "a", data=DENSE)
    source = open_data(locate(tmp_path / "a"))
    before = source.fingerprint()
    (tmp_path / "a/c/0/0").write_bytes(b"damaged")
    assert source.fingerprint() != before
    with pytest.raises(errors.IntegrityError, match="cannot be decoded"):
        source.read(whole(DENSE.shape))
    array.resize((5, 5))
    with pytest.raises(errors.InputChangedError):
        source.read(whole((2, 2)))


def test_paths_that_hold_no_tensor(tmp_path):
    with pytest.raises(errors.MissingFileError, match="check the path"):
        open_data(locate(tmp_path / "a.zarr"))
    (tmp_path / "a.zarr.outcore-job").mkdir()
    with pytest.raises(errors.MissingFileError, match="resume"):
        open_data(locate(tmp_path / "a.zarr"))
    (tmp_path / "a.zarr/c").mkdir(parents=True)
    with pytest.raises(errors.FormatError, match="unfinished or is not Zarr"):
        open_data(locate(tmp_path / "a.zarr"))
    for suffix, hint in {
        "bin": "immutable_const",
        "h5": "HDF5",
        "npz": "zip",
        "zip": "zip",
    }.items():
        (tmp_path / f"a.{suffix}").write_text("something else")
        with pytest.raises(errors.FormatError, match=hint):
            open_data(locate(tmp_path / f"a.{suffix}"))


def test_format_libraries_load_only_when_used():
    code = (
        "import sys, outcore.storage.formats.registry, outcore.storage.formats.exporting;"
        "assert not {'zarr', 'h5py'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_broken_link_and_a_broken_npy_header_are_named(tmp_path):
    (path := tmp_path / "a.npy").symlink_to("gone.npy")
    with pytest.raises(errors.MissingFileError, match="does not exist"):
        open_data(locate(path))
    np.save(path, np.ones(3))
    path.write_bytes(path.read_bytes().replace(b"}", b" ", 1))
    with pytest.raises(errors.FormatError, match="write it again"):
        open_data(locate(path))
