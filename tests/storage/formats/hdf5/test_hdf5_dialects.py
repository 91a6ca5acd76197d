"""The layouts that Cell Ranger, MATLAB and old versions of AnnData give to HDF5."""

import h5py
import hdf5plugin
import numpy as np
import pytest
import scanpy
import scipy.io
import scipy.sparse as sp

import outcore as oc
from helpers import dense

COUNTS = np.int32([[1, 2, 0], [3, 0, 4]])


def read(*arguments):
    return dense(oc.open(*arguments).compute(max_tile=2))


@pytest.mark.parametrize("group", ["matrix", "GRCh38"])
def test_cell_ranger_gives_cells_by_genes_as_scanpy_does(group):
    matrix, genes = sp.csc_array(COUNTS.T), np.bytes_(["a", "b", "c"])
    members = {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}
    members |= dict.fromkeys(["genes", "gene_names", "features/id", "features/name"], genes)
    members |= {"features/feature_type": [b"Gene Expression"] * 3, "barcodes": [b"AC", b"GT"]}
    with h5py.File("cells.h5", "w") as file:
        for name, values in members.items():
            file[f"{group}/{name}"] = values
    np.testing.assert_array_equal(read("cells.h5"), scanpy.read_10x_h5("cells.h5").X.toarray())


def test_anndata_from_before_0_7():
    matrix = sp.csr_array(COUNTS)
    with h5py.File("old.h5ad", "w") as file:
        for key, scale in [("X", 1), ("raw.X", 2)]:
            group = file.create_group(key)
            group.attrs.update(h5sparse_format="csr", h5sparse_shape=COUNTS.shape)
            group.update(data=matrix.data * scale, indices=matrix.indices, indptr=matrix.indptr)
        file["var"] = np.rec.fromarrays([np.bytes_(["a", "b", "c"])], names="index")
        file["obsm"] = np.array([(row, 7) for row in COUNTS], [("X_pca", "f4", 3), ("n", "i8")])
    for key, scale in [(None, 1), ("raw/X", 2), ("obsm/X_pca", 1)]:
        np.testing.assert_array_equal(read("old.h5ad", key), COUNTS * scale)


def write_workspace(path):
    matrix = sp.csc_array(COUNTS.astype(float))
    with h5py.File(path, "w", userblock_size=512) as file:
        file["a"], file["s/flags"] = COUNTS.T, np.uint8(COUNTS.T > 1)
        file["z"] = np.rec.fromarrays([COUNTS.T * 1.0, COUNTS.T * 2.0], names="real,imag")
        file["text"] = np.uint16([[104], [105]])
        file.create_group("m").update(
            data=matrix.data, ir=np.uint64(matrix.indices), jc=np.uint64(matrix.indptr)
        )
        file["m"].attrs["MATLAB_sparse"] = np.uint64(2)
        kinds = {"a": "int32", "s": "struct", "s/flags": "logical", "text": "char"}
        for key, kind in (kinds | dict.fromkeys("zm", "double")).items():
            file[key].attrs["MATLAB_class"] = np.bytes_(kind)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def test_matlab_arrays_have_the_shape_that_they_have_in_matlab():
    write_workspace("w.mat")
    expected = {"a": COUNTS, "s/flags": COUNTS > 1, "z": COUNTS * (1 + 2j), "m": COUNTS * 1.0}
    for key, values in expected.items():
        np.testing.assert_array_equal(read("w.mat", key), values, strict=True)
    with pytest.raises(oc.OutcoreError, match="class char"):
        oc.open("w.mat", "text")


def test_a_file_that_matlab_itself_wrote():
    path = f"{scipy.io.matlab.__path__[0]}/tests/data/testhdf5_7.4_GLNX86.mat"
    np.testing.assert_allclose(read(path), [np.linspace(0, 2 * np.pi, 9)], strict=True)


def test_an_older_mat_file_names_the_remedy():
    scipy.io.savemat("old.mat", {"a": COUNTS})
    with pytest.raises(oc.OutcoreError, match=r"v7\.3"):
        oc.open("old.mat")


@pytest.mark.parametrize("name", ["cells.loom", "scan.nxs", "data"])
@pytest.mark.parametrize("codec", [hdf5plugin.Zstd, hdf5plugin.Blosc])
def test_hdf5_under_any_name_and_with_plugins(name, codec):
    hdf5plugin.register()  # Importing netCDF4 offers a Blosc filter that h5py cannot write with.
    with h5py.File(name, "w") as file:
        file.create_dataset("matrix", data=np.tile(COUNTS, 50), **codec())
    np.testing.assert_array_equal(oc.open(name).compute(), np.tile(COUNTS, 50))
