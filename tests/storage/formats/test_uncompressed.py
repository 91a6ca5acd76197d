"""Uncompressed Zarr and HDF5 are read without their libraries, to the same values."""

import h5py
import numpy as np
import pytest
import zarr
from zarr.codecs import BytesCodec

import outcore as oc
from outcore.storage.formats.chunked import ChunkedArray

VALUES = np.arange(7 * 11 * 5).reshape(7, 11, 5)


@pytest.fixture
def without_libraries(monkeypatch):
    monkeypatch.delattr(ChunkedArray, "read")


def assert_reads(path, expected):
    tensor = oc.open(path)
    np.testing.assert_array_equal(tensor.compute(), expected)
    np.testing.assert_array_equal(tensor[1:, 3:10].compute(max_tile=3), expected[1:, 3:10])


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "f4", "fill_value": np.nan},
        {"dtype": "c16", "fill_value": 2j},
        {"dtype": "bool", "fill_value": True},
        {"dtype": "i2", "serializer": BytesCodec(endian="big")},
        {"dtype": "f8", "chunk_key_encoding": {"name": "default", "separator": "."}},
        {"dtype": "u1", "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"dtype": ">f8", "zarr_format": 2, "order": "F", "fill_value": None},
        {"dtype": "i4", "zarr_format": 2, "fill_value": 9},
    ],
    ids=lambda options: options["dtype"],
)
def test_zarr_with_missing_and_overhanging_chunks(tmp_path, without_libraries, options):
    path = tmp_path / "x.zarr"
    array = zarr.create_array(
        path, shape=VALUES.shape, chunks=(2, 4, 3), compressors=None, **options
    )
    array[2:] = VALUES[2:].astype(options["dtype"])
    assert_reads(path, array[...])


@pytest.mark.parametrize("change", [-1, 8])
def test_a_chunk_of_the_wrong_size_is_refused(tmp_path, change):
    zarr.create_array(tmp_path / "x.zarr", data=VALUES, chunks=(2, 4, 3), compressors=None)
    with open(tmp_path / "x.zarr/c/1/1/0", "r+b") as file:
        file.truncate(2 * 4 * 3 * 8 + change)
    with pytest.raises(oc.IntegrityError, match=r"c/1/1/0 has \d+ bytes"):
        oc.open(tmp_path / "x.zarr")[2, 4, 0].compute()


@pytest.mark.parametrize(("dtype", "user_block"), [("f4", 0), (">i2", 1024), ("f2", 512)])
def test_contiguous_hdf5(tmp_path, without_libraries, dtype, user_block):
    with h5py.File(tmp_path / "x.h5", "w", userblock_size=user_block) as file:
        file["x"] = VALUES.astype(dtype)
    assert_reads(tmp_path / "x.h5", VALUES)


def test_hdf5_that_only_its_library_can_read(tmp_path):
    shifted = h5py.h5t.STD_I16LE.copy()
    shifted.set_precision(12)
    shifted.set_offset(3)
    with h5py.File(tmp_path / "shifted.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", shifted, h5py.h5s.create_simple(VALUES.shape))
        file["x"][...] = VALUES
    with h5py.File(tmp_path / "unwritten.h5", "w", userblock_size=512) as file:
        file.create_dataset("x", VALUES.shape, "f4", fillvalue=3)
    assert_reads(tmp_path / "shifted.h5", VALUES)
    assert_reads(tmp_path / "unwritten.h5", np.full(VALUES.shape, 3))


@pytest.mark.parametrize(("dtype", "version"), [("f4", "earliest"), (">i8", "latest")])
@pytest.mark.parametrize("most", [None, (None, 90, 70), (None, None, 70)])
def test_parts_of_hdf5_chunks(tmp_path, without_libraries, dtype, version, most):
    values = np.arange(50 * 90 * 70).reshape(50, 90, 70).astype(dtype)
    with h5py.File(tmp_path / "x.h5", "w", libver=version) as file:
        file.create_dataset("x", data=values, chunks=(24, 50, 30), maxshape=most)
    tensor = oc.open(tmp_path / "x.h5")
    np.testing.assert_array_equal(tensor.compute(), values)
    np.testing.assert_array_equal(tensor[7:, 3:80, 29:].compute(max_tile=23), values[7:, 3:80, 29:])
    assert oc.plan(tensor[0]).bytes_read < values.nbytes / 4


def test_hdf5_with_an_unwritten_chunk(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (3, 2**15), "f4", chunks=(1, 2**15), fillvalue=3)[::2] = 1
    assert oc.open(tmp_path / "x.h5").mean(1).compute().tolist() == [1, 3, 1]
