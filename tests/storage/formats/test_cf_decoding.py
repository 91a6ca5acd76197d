"""Packed and masked values read as xarray and netCDF4 read them, from files that they wrote."""

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr

import outcore as oc

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata",
    "ignore:to_xarray.*stay numbers",
    "ignore:The data type",
    "ignore::xarray.SerializationWarning",
)
NAN = np.nan


def write_hdf5(values, attributes):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("v", data=values).attrs.update(attributes)
    return "a.h5"


def write_zarr(values, attributes, version=3):
    zarr.create_array("a.zarr", data=values, attributes=attributes, zarr_format=version)
    return "a.zarr"


def write_store(values, attributes):
    oc.save(values, "a.zarr", attrs=attributes)
    return "a.zarr"


def write_netcdf(codes, attributes, format="NETCDF4", unwritten=0, name="a.nc"):
    with netCDF4.Dataset(name, "w", format=format) as file:
        file.createDimension("x", len(codes) + unwritten)
        variable = file.createVariable(
            "v", codes.dtype, "x", fill_value=attributes.get("_FillValue")
        )
        variable.setncatts({k: v for k, v in attributes.items() if k != "_FillValue"})
        variable.set_auto_maskandscale(False)
        variable[: len(codes)] = codes
    return name


@pytest.mark.parametrize(
    "write", [write_hdf5, write_zarr, lambda *a: write_zarr(*a, 2), write_store, write_netcdf]
)
def test_every_format_is_decoded_by_default(write):
    path = write(np.int16([100, -999]), {"scale_factor": 0.01, "_FillValue": -999, "units": "K"})
    opened = oc.open(path)
    np.testing.assert_array_equal(opened.compute(), [1, NAN])
    assert opened.attrs == {"units": "K"}
    assert oc.open(path, decode=False).compute().tolist() == [100, -999]


@pytest.mark.parametrize(
    ("dtype", "coding"),
    [
        ("i2", {"scale_factor": np.float32(0.1), "add_offset": np.float32(3), "_FillValue": -7}),
        ("i4", {"scale_factor": np.float32(0.1), "add_offset": np.float32(3)}),
        ("i2", {"scale_factor": np.float32(0.1), "add_offset": 3.0}),
        ("u2", {"scale_factor": np.float32(0.1)}),
        ("i2", {"add_offset": np.float32(3)}),
        ("i4", {"scale_factor": 0.1, "missing_value": [-7, 9]}),
        ("i1", {"_Unsigned": "true", "_FillValue": np.int8(-7), "add_offset": 0.5}),
        ("i1", {"_Unsigned": "true"}),
        ("u1", {"_Unsigned": "false", "_FillValue": np.uint8(249)}),
        ("f4", {"_FillValue": np.float32(-7), "missing_value": 1e20}),
        ("f4", {"scale_factor": 0.1}),
        ("i8", {"_FillValue": -7}),
        ("i1", {"dtype": "bool"}),
    ],
)
def test_decoding_gives_xarrays_bits(dtype, coding):
    codes = np.arange(-300, 300).astype(dtype)
    expected = xr.decode_cf(xr.Dataset({"a": ("x", codes, coding)})).a.values
    found = oc.open(write_hdf5(codes, coding)).compute()
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("codes", "attributes", "values"),
    [
        (np.int16([1, -999, 3]), {"valid_range": [0, 100]}, [1, NAN, 3]),
        (np.float32([0.1, 0.2]), {"valid_max": 0.1}, [np.float32(0.1), NAN]),
        (np.float32([1, 1e20]), {"missing_value": 1e20}, [1, NAN]),
        (np.int16([1, -999]), {"missing_value": "-999"}, [1, NAN]),
        (np.float64([1, 2]), {"missing_value": "none"}, [1, 2]),
        (np.int8([100, -1]), {"scale_factor": 10, "_FillValue": -1}, [1000, NAN]),
        (np.int8([1, -56]), {"valid_range": np.int16([0, 255])}, [1, 200]),
        (np.int8([-2, -1]), {"_Unsigned": "True", "valid_max": np.int8(-2)}, [254, NAN]),
        (np.int16([-4, 4, 5]), {"scale_factor": 0.5, "valid_range": [-2.0, 2.0]}, [-2, 2, NAN]),
        (np.int16([-4, 4]), {"scale_factor": -0.5, "valid_min": 0.0}, [2, NAN]),
        (np.int64([5, 2**63 - 1]), {"_FillValue": 2**63 - 1}, [5, NAN]),
    ],
)
def test_ranges_and_loosely_typed_attributes(codes, attributes, values):
    np.testing.assert_array_equal(oc.open(write_hdf5(codes, attributes)).compute(), values)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"scale_factor": [1.0, 2.0]}, "one number"),
        ({"valid_range": "0 to 9"}, "two numbers"),
        ({"valid_range": [9, 0]}, "holds nothing"),
        ({"_FillValue": -1}, "would round"),
    ],
)
def test_what_cannot_be_decoded_is_refused(attributes, message):
    path = write_hdf5([1, 2**53 + 1], attributes)
    with pytest.raises(oc.OutcoreError, match=f"{message}.*decode=False"):
        oc.open(path).compute()
    assert oc.open(path, decode=False).compute().tolist() == [1, 2**53 + 1]


@pytest.mark.parametrize("name", ["a.nc", "a.h5"])
def test_an_element_that_was_never_written_is_missing(name):
    found = oc.open(write_netcdf(np.float32([1]), {}, unwritten=1, name=name), "v").compute()
    np.testing.assert_array_equal(found, np.float32([1, NAN]), strict=True)
    found = oc.open(write_netcdf(np.int32([1]), {}, name=name), "v").compute()
    np.testing.assert_array_equal(found, np.int32([1]), strict=True)
    write_netcdf(np.int32([1]), {}, unwritten=1, name=name)
    with pytest.raises(oc.OutcoreError, match="nothing was written; pass decode=True"):
        oc.open(name, "v").sum().compute()
    np.testing.assert_array_equal(oc.open(name, "v", decode=True).compute(), [1, NAN])
    assert oc.open(name, "v", decode=False).compute().tolist() == [1, 1 - 2**31]


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("fill", [None, -1])
def test_a_variable_may_end_before_its_unlimited_dimension(format, fill):
    with netCDF4.Dataset("a.nc", "w", format=format) as file:
        file.createDimension("time", None)
        file.createDimension("x", 2)
        file.createVariable("time", "i4", "time")[:] = range(4)
        file.createVariable("v", "f8", ("time", "x"), fill_value=fill)[0] = [1, 2]
    found = oc.open("a.nc", "v").compute(max_tile=2)
    np.testing.assert_array_equal(found, [[1, 2]] + [[NAN, NAN]] * 3)


def test_a_store_gives_back_what_was_saved_whatever_range_it_inherited():
    path = write_store(np.array([-5.0, 20]), {"valid_range": [200, 350]})
    assert oc.open(path).compute().tolist() == [-5, 20]


def test_a_sparse_store_is_not_decoded():
    path = write_store(sp.eye_array(2), {"add_offset": 1.0})
    with pytest.raises(oc.OutcoreError, match=r"add_offset.*decode=False"):
        oc.open(path)
    assert oc.open(path, decode=False).sum().item() == 2


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("seed", range(12))
def test_what_netcdf4_writes_reads_as_netcdf4_reads_it(format, seed):
    rng = np.random.default_rng(seed)
    kind = np.dtype(
        rng.choice(["i2", "i4", "f4", "f8"] + ["u2", "i8"] * (format == "NETCDF4"))
    ).type
    offers = {
        "scale_factor": rng.choice([np.float32, np.float64])(0.3),
        "add_offset": np.float32(7),
        "_FillValue": kind(5),
        "missing_value": np.array([6, 7], kind),
        "valid_range": np.array([2, 17], kind),
        "valid_min": kind(3),
        "valid_max": kind(15),
    }
    attributes = {name: value for name, value in offers.items() if rng.random() < 0.4}
    path = write_netcdf(rng.permutation(20).astype(kind), attributes, format, unwritten=2)
    with netCDF4.Dataset(path) as file:
        expected = file["v"][:].astype(float).filled(NAN)
    np.testing.assert_allclose(oc.open(path, decode=True).compute(max_tile=8), expected, 1e-6)


@pytest.mark.parametrize("target", ["netcdf4", "h5netcdf", "scipy", 2, 3])
def test_what_xarray_writes_reads_as_xarray_reads_it(target):
    rng = np.random.default_rng(0)
    floats = np.where(rng.random((5, 4)) < 0.2, NAN, rng.normal(size=(5, 4)))
    arrays = {
        "floats": floats * [1e-300, 1, np.inf, 1e300],
        "single": floats.astype(">f4"),
        "whole": rng.integers(-2, 2, (5, 4), "int32"),
        "flags": floats > 0,
        "packed": floats,
        "masked": floats.round(),
        "filled": floats,
    }
    if target in (2, 3):
        arrays |= {"complex": floats * 1j, "large": np.full((5, 4), 2**64 - 2, "uint64")}
    encoding = {
        "packed": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 1.0, "_FillValue": -32768},
        "masked": {"dtype": "i1", "_FillValue": 0},
        "filled": {"_FillValue": -999.0},
    }
    dataset = xr.Dataset({name: (("x", "y"), values) for name, values in arrays.items()})
    dataset = dataset.assign_coords(x=[9, 7, 5, 3, 1], y=list("abcd"), height=2.0)
    if target in (2, 3):
        dataset.to_zarr(path := "a.zarr", encoding=encoding, zarr_format=target)
    else:
        dataset.to_netcdf(path := "a.nc", encoding=encoding, engine=target)
    for name, expected in xr.load_dataset(path).data_vars.items():
        found = oc.open(path, name).to_xarray().compute()
        xr.testing.assert_identical(found, expected)
        assert found.dtype == expected.dtype.newbyteorder("=")


@pytest.mark.parametrize("seed", range(6))
def test_plain_arrays_of_h5py_and_zarr_keep_their_bits(seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(["i1", ">u2", "i4", ">i8", "f2", "f8"][seed])
    values = rng.integers(0, 256, (7, 6 * dtype.itemsize), "u1").view(dtype)
    values[:4] = 0  # zarr leaves these chunks out.
    values[6] = {">u2": 2**16 - 1, "<i4": 1 - 2**31}.get(dtype.str, 1)  # Only NetCDF masks these.
    zarr.create_array("a.zarr", data=values, chunks=(2, 4), zarr_format=2 + seed % 2)
    for path in ("a.zarr", write_hdf5(values, {"units": "m"})):
        found = oc.open(path).compute(max_tile=3)
        assert found.tobytes() == values.astype(dtype.newbyteorder("=")).tobytes()


def write_times(name, numbers, **attributes):
    coords = {"time": ("time", numbers, attributes)}
    xr.DataArray(np.array(numbers, float), coords, name="v").to_netcdf(name)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"units": "months since 1990-01-01"}, {"units": "months since 2000-01-01"}),
        ({"units": "months since 1990-01-01"}, {"units": "days since 2000-01-01"}),
        ({"units": "hours"}, {"units": "days"}),
        ({"units": "days since 1990-01-01"}, {"calendar": "360_day"}),
        ({"units": "days since 1990-01-01", "calendar": "noleap"}, {"calendar": "360_day"}),
        ({"units": "months since 1990-01-01"}, {"calendar": "noleap"}),
    ],
)
def test_coordinates_in_other_units_or_calendars_are_not_joined(first, second):
    write_times("a.nc", [5, 6], **first)
    write_times("b.nc", [0, 1], **first | second)
    with pytest.raises(oc.OutcoreError, match=r"cannot be joined.*np.concatenate"):
        oc.open("*.nc")
    assert np.concatenate([oc.open("a.nc"), oc.open("b.nc")]).compute().tolist() == [5, 6, 0, 1]


@pytest.mark.parametrize(
    ("first", "second", "values"),
    [
        ("days since 1990-01-01", "hours since 2000-01-01", [5, 6, 0, 1]),
        ("months since 1990-01-01", "months since 1990-01-01", [0, 1, 5, 6]),
        ("degrees_east", "degree_E", [0, 1, 5, 6]),
    ],
)
def test_coordinates_that_can_be_compared_give_the_order(first, second, values):
    write_times("a.nc", [5, 6], units=first)
    write_times("b.nc", [0, 1], units=second)
    assert oc.open("*.nc").compute().tolist() == values


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_large_block_is_decoded_in_bands(format, monkeypatch):
    monkeypatch.setattr("outcore.storage.formats.derived._DECODED_AT_ONCE", 500)
    values = np.random.default_rng(0).integers(0, 9, (3, 2000)).astype("f4")
    encoding = {"v": {"_FillValue": 0}}
    xr.DataArray(values, name="v").to_netcdf("a.nc", format=format, encoding=encoding)
    np.testing.assert_array_equal(oc.open("a.nc").compute(), np.where(values, values, NAN))
