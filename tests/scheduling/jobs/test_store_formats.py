"""Other programs open what outcore writes, and outcore opens what it has ever written."""

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import zarr
from faults import HERE, matrix, watched_save

import outcore as oc
from helpers import dense

# The stores in this folder are never made again: they stand for files that users hold.
FORMAT_1 = HERE / "stores" / "format-1"
VALUES = np.arange(36.0).reshape(6, 6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dense", np.diag(np.arange(1.0, 7.0))),
        ("sparse", VALUES * (VALUES % 7 == 0)),
        ("bfloat16", VALUES.astype(ml_dtypes.bfloat16)),
        ("scalar", np.array(630.0)),
    ],
)
def test_format_1_opens(name, expected):
    value = oc.open(FORMAT_1 / f"{name}.zarr").compute()
    assert hasattr(value, "todense") == (name == "sparse")
    np.testing.assert_array_equal(dense(value), expected, strict=True)


def test_format_1_keeps_a_quantized_range():
    stored = oc.open(FORMAT_1 / "quantized.zarr")
    np.testing.assert_array_equal(stored.codes.compute(), VALUES.astype("uint8"), strict=True)
    np.testing.assert_array_equal(oc.dequantize(stored).compute(), 2 * VALUES)


def test_a_quantized_result_is_stored_with_its_computed_range(out):
    tensor = oc.quantize(oc.asarray(matrix(), "float32"))
    stored = oc.save(tensor, out, max_tile=16)
    np.testing.assert_array_equal(oc.dequantize(stored).compute(), oc.dequantize(tensor).compute())
    assert watched_save(tensor, out) is None


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float64", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (23,), (3, 10, 11)])
def test_zarr_and_dask_read_a_store(dtype, shape, out):
    values = np.asarray(np.random.default_rng(0).integers(0, 3, shape), dtype)
    oc.save(values, out, max_tile=7)
    np.testing.assert_array_equal(zarr.open_array(out, mode="r")[...], values, strict=True)
    np.testing.assert_array_equal(da.from_zarr(str(out)).compute(scheduler="sync"), values)


def test_xarray_reads_a_factor_whose_zero_tiles_are_not_stored(out):
    xarray = pytest.importorskip("xarray")
    stored = oc.save(oc.cholesky(matrix(50)), out, key="factor", max_tile=16)
    assert not (out / "factor" / "c" / "0" / "1").exists()
    factor = xarray.open_zarr(out, consolidated=False, chunks=None)["factor"]
    np.testing.assert_array_equal(factor.values, stored.compute())
