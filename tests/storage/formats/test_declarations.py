"""What an input says about itself is checked, and a lazy input stays lazy."""

import json
import sys
import tracemalloc

import dask.array as da
import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr

import outcore as oc
from outcore.base import errors

VALUES = np.arange(24.0).reshape(6, 4)
DENSE_META, SPARSE_META = np.empty((0, 0)), sp.csr_matrix((0, 0))


def declare(function, meta=DENSE_META, dtype="f8"):
    return da.from_array(VALUES, (3, 4)).map_blocks(function, meta=meta.astype(dtype), dtype=dtype)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (declare(lambda v: v / 4, dtype="i8"), "float64 values that its declared int64"),
        (declare(lambda v: v.astype("i8") * 20, dtype="u1"), "declared uint8"),
        (declare(lambda v: v * 1j), "complex128 values"),
        (declare(lambda v: v * 1e300, dtype="f4"), "declared float32"),
        (declare(lambda v: v[:1]), r"shape \(1, 4\), and its chunks declare \(3, 4\)"),
        (declare(lambda v: v[:2] if v[0, 0] else np.ones((4, 4))), "chunks declare"),
        (declare(sp.csr_matrix), "is sparse, and the array's meta is dense"),
        (declare(np.asarray, SPARSE_META), "is dense, and the array's meta is sparse"),
        (declare(lambda v: sp.csr_matrix(v[:2]), SPARSE_META), "chunks declare"),
        (declare(lambda v: sp.csr_matrix(v / 4), SPARSE_META, "i8"), "declared int64"),
    ],
)
def test_dask_blocks_that_differ_from_their_declaration(array, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        oc.asarray(array).compute(threads=2)
    with pytest.raises(errors.InvalidArgumentError, match=message):
        oc.save(oc.asarray(array) * 2, "a.zarr")


def test_harmless_casts_of_dask_blocks():
    for array, expected in [
        (declare(lambda v: v / 7, dtype="f4"), (VALUES / 7).astype("f4")),
        (declare(np.asarray, dtype="i2"), VALUES.astype("i2")),
        # Joining these two blocks as they are would cast the second to the first one's type.
        (declare(lambda v: v / 8 if v[0, 0] else v.astype(int)), VALUES / ([[1]] * 3 + [[8]] * 3)),
    ]:
        np.testing.assert_array_equal(oc.asarray(array).compute(), expected, strict=True)


def test_xarray_and_dataframes_over_dask_stay_lazy():
    calls = []
    array = declare(lambda v: calls.append(1) or v)

    class Frame:
        def to_dask_array(self, lengths):
            assert lengths is True
            return array

    labelled = xr.DataArray(array)
    tensors = oc.asarray(labelled), oc.asarray(VALUES * 0) + labelled.variable, oc.asarray(Frame())
    assert not calls
    for tensor in tensors:
        np.testing.assert_array_equal(tensor.compute(), VALUES)


def test_xarray_over_a_file_stays_lazy():
    values = np.ones((2000, 1500))
    xr.Dataset({"t": (("x", "y"), values)}).to_zarr("a.zarr", zarr_format=2)
    lazy = xr.open_zarr("a.zarr", chunks=None).t
    tracemalloc.start()
    tensor, turned = oc.asarray(lazy), oc.asarray(lazy[::2].T)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 4
    assert (tensor.sum().item(), turned.sum().item()) == (values.size, values.size / 2)


def test_arrays_in_memory_are_still_viewed():
    values = np.zeros(10**6)
    tensors = [oc.asarray(each) for each in (xr.DataArray(values), pd.Series(values, copy=False))]
    values[0] = 3
    assert [tensor.sum().item() for tensor in tensors] == [3, 3]
    assert not any("Dask" in repr(tensor) for tensor in tensors)


def test_large_handles_and_lists_are_refused_with_a_remedy():
    class Handle:
        def __init__(self, size):
            self.shape, self.dtype = (size,), np.dtype("f8")

        def __getitem__(self, key):
            return np.ones(self.shape)[key]

        def __array__(self, dtype=None, copy=None):
            return self[:]

    assert oc.asarray(Handle(3)).sum().item() == 3
    assert oc.asarray([da.ones(2), da.ones(2)]).sum().item() == 4
    for value, remedy in [
        (Handle(10**12), "from_array"),
        ([da.ones(10**12, chunks=-1)] * 2, "stack"),
        (xr.Dataset({"t": ("x", [1.0])}), "variables"),
    ]:
        with pytest.raises(errors.UnsupportedError, match=remedy):
            oc.asarray(value)


def test_an_hdf5_filter_that_is_missing(monkeypatch, tmp_path):
    with h5py.File("a.h5", "w") as file:
        options = {"chunks": (4,), "compression": 399, "allow_unknown_filter": True}
        file.create_dataset("a", (4,), "f8", **options).id.write_direct_chunk((0,), b"x" * 9)
    (tmp_path / "hdf5plugin.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "hdf5plugin", raising=False)
    with pytest.raises(errors.MissingExtraError, match=r"filter 399.*pip install hdf5plugin"):
        oc.open("a.h5").compute()
    assert sys.modules.pop("hdf5plugin")


def test_bfloat16_that_a_format_cannot_name():
    np.save("a.npy", VALUES.astype(ml_dtypes.bfloat16))
    with pytest.raises(errors.UnsupportedError, match=r"view\(ml_dtypes.bfloat16\)"):
        oc.open("a.npy")
    advised = oc.asarray(np.load("a.npy", mmap_mode="r").view(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(advised.astype("f8").compute(), VALUES)
    zarr.create_array("a.zarr", shape=(2,), dtype="u2", zarr_format=2)
    with open("a.zarr/.zarray", "r+") as file:
        document = json.load(file) | {"dtype": "bfloat16"}
        file.seek(0)
        json.dump(document, file, indent=4)
    with pytest.raises(errors.UnsupportedError, match=r"bfloat16.*float32"):
        oc.open("a.zarr")


@pytest.mark.parametrize("shape", [(-1,), (True, 2), (0, 2**70), (0, 2**61), (1,) * 70, None])
def test_npy_headers_that_lie(shape):
    header = repr({"descr": "<f8", "fortran_order": False, "shape": shape}).encode()
    length = len(header) if shape else 2**32 - 1
    with open("a.npy", "wb") as file:
        file.write(b"\x93NUMPY\2\0" + length.to_bytes(4, "little") + header + bytes(64))
    with pytest.raises(errors.FormatError, match=r"a\.npy"):
        oc.open("a.npy")


def test_an_empty_array_with_a_huge_axis():
    np.save("a.npy", np.empty((0, 2**59)))
    assert oc.open("a.npy").compute().shape == (0, 2**59)


@pytest.mark.parametrize("text", ['{"attributes": [1]}', "[" * 100_000], ids=["list", "deep"])
@pytest.mark.parametrize("key", [None, "inner"])
def test_odd_zarr_metadata(text, key, tmp_path):
    zarr.create_group("a.zarr").create_group("inner")
    (tmp_path / "a.zarr" / (key or "") / "zarr.json").write_text(text)
    with pytest.raises(oc.OutcoreError, match=r"zarr\.json"):
        oc.open("a.zarr")


@pytest.mark.parametrize("fault", ["cycle", "a.h5ad", "a.zarr"])
def test_anndata_that_holds_no_entries(fault):
    name, size = fault.replace("cycle", "a.h5ad"), 10**13
    root = zarr.create_group(name) if name == "a.zarr" else h5py.File(name, "w")
    group = root.create_group("X")
    group.attrs.update({"encoding-type": "csr_matrix", "shape": [1, 2**40]})
    create = group.create_array if name == "a.zarr" else group.create_dataset
    create("indptr", data=np.array([0, size]))
    create("indices", shape=(size,), dtype="i8", chunks=(1000,))
    if fault == "cycle":
        group["data"] = h5py.SoftLink("/X/data")
    else:
        create("data", shape=(size,), dtype="f4", chunks=(1000,))
    with pytest.raises(
        errors.FormatError, match="lacks the array" if fault == "cycle" else "written"
    ):
        oc.open(name, key="X")
