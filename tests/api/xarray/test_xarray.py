"""NetCDF and Zarr in, xarray's own methods on tensors, and stores that xarray reads."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import outcore as oc
from outcore.scheduling import computing

pytestmark = pytest.mark.filterwarnings(
    "error::outcore.OutcoreWarning", "ignore:Consolidated metadata"
)
PACKED = {"sst": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}}


@pytest.fixture
def sst():
    values = 280 + np.random.default_rng(0).normal(size=(24, 3, 4)).round(2)
    values[:, 0, 0] = values[5, 1, 2] = np.nan
    coords = {
        "time": pd.date_range("2000-01-01", periods=24, freq="MS"),
        "lat": [-30.0, 0, 60],
        "lon": [0, 90, 180, 270],
    }
    return xr.DataArray(values, coords, name="sst", attrs={"units": "K"})


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
@pytest.mark.parametrize("unlimited", [[], ["time"]])
def test_netcdf_is_decoded_as_xarray_does(engine, unlimited, sst):
    sst.to_netcdf("a.nc", engine=engine, encoding=PACKED, unlimited_dims=unlimited)
    opened, expected = oc.open("a.nc"), xr.load_dataarray("a.nc")
    np.testing.assert_array_equal(opened.compute(max_tile=2), expected, strict=True)
    xr.testing.assert_identical(opened.to_xarray().compute(), expected)
    assert opened.attrs == {"units": "K"}
    assert oc.open("a.nc", "sst", decode=False)[0, 0, 0].item() == -32768


def test_several_files_are_joined_in_the_order_of_their_coordinates(sst, client):
    sst[:10].to_netcdf("b.nc", encoding=PACKED)
    sst[10:].to_netcdf("a.nc", encoding={"sst": PACKED["sst"] | {"add_offset": 270.0}})
    for files in ("*.nc", ["a.nc", "b.nc"]):
        xr.testing.assert_allclose(oc.open(files).to_xarray().compute(), sst)
    np.testing.assert_allclose(oc.open("*.nc").compute(client=client), sst)


@pytest.mark.parametrize(
    "other",
    [
        lambda sst: sst[8:],
        lambda sst: sst[10:].assign_coords(lat=[-30.0, 0, 61]),
        lambda sst: sst[10:].assign_attrs(units="degC"),
        lambda sst: sst[:10],
    ],
    ids=["overlap", "other grid", "other units", "copy"],
)
def test_files_that_do_not_fit_together_are_refused(other, sst):
    sst[:10].to_netcdf("a.nc")
    other(sst).to_netcdf("b.nc")
    with pytest.raises(oc.OutcoreError, match=r"\.nc"):
        oc.open("*.nc")


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
def test_a_file_cut_short_or_a_missing_key_is_named(engine, sst, tmp_path):
    xr.Dataset({"sst": sst, "ice": sst}).to_netcdf("a.nc", engine=engine)
    with pytest.raises(oc.OutcoreError, match="ice"):
        oc.open("a.nc")
    (tmp_path / "b.nc").write_bytes((tmp_path / "a.nc").read_bytes()[:-900])
    with pytest.raises(oc.OutcoreError, match=r"b\.nc"):
        oc.open("b.nc", "ice").compute()


@pytest.mark.parametrize("name", ["2.zarr", "3.zarr", "a.h5"])
def test_zarr_and_hdf5_are_decoded_too(name, sst):
    if name == "a.h5":
        sst.to_netcdf(name, encoding=PACKED, engine="h5netcdf")
    else:
        sst.to_zarr(name, encoding=PACKED, zarr_format=int(name[0]))
    xr.testing.assert_allclose(oc.open(name, "sst").to_xarray().compute(), sst)
    assert oc.open(name, "sst", decode=False).dtype == np.int16


@pytest.mark.parametrize(
    "method",
    [
        lambda x: x.mean("time"),
        lambda x: x.std(["lat", "lon"]),
        lambda x: x.groupby("time.month").mean(),
        lambda x: x.groupby("time.month") - x.groupby("time.month").mean(),
        lambda x: x.weighted(np.cos(np.deg2rad(x.lat))).mean(["lat", "lon"]),
        lambda x: x.resample(time="YS").max(),
        lambda x: x.sel(lon=[270, 0]).fillna(0).stack(cell=["lat", "lon"]).T,
        lambda x: x.where(x > 280).count("time"),
    ],
)
def test_xarrays_methods_stay_lazy(method, sst, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(computing, "compute", None)
        result = method(sst.copy(data=oc.asarray(sst.values)))
    assert isinstance(result.data, oc.Tensor)
    xr.testing.assert_allclose(result.compute(), method(sst))


def test_xarray_writes_a_tensor_without_loading_it(sst, monkeypatch):
    lazy = xr.DataArray(oc.asarray(sst.values), sst.coords, name="sst")
    monkeypatch.setattr(computing, "compute", None)
    (lazy + 1).to_zarr("a.zarr")
    xr.testing.assert_allclose(xr.open_zarr("a.zarr").sst.compute(), sst + 1)


def test_xarray_reads_a_new_store(sst):
    labelled = sst.assign_coords(ocean=("lon", list("AIPP")), depth=5.0)
    labels = {"dims": sst.dims, "coords": labelled.coords, "attrs": sst.attrs}
    for _ in range(2):
        saved = oc.save(sst.values, "a.zarr", key="sst", max_tile=5, **labels)
    found = xr.open_zarr("a.zarr").sst.compute()
    xr.testing.assert_equal(found, labelled)
    xr.testing.assert_equal(saved.to_xarray().compute(), labelled)
    assert found.units == saved.attrs["units"] == "K"
    found.assign_coords(ocean=found.ocean.astype(object)).to_netcdf("a.nc")
    xr.testing.assert_equal(oc.open("a.nc").to_xarray().compute(), labelled)


@pytest.mark.parametrize("version", [2, 3])
def test_xarray_reads_what_is_added_to_its_store(version, sst):
    sst.to_zarr("a.zarr", zarr_format=version)
    modes = np.arange(48.0).reshape(24, 2)
    oc.save(modes, "a.zarr", key="modes", dims=["time", "mode"], coords={"mode": [1, 2]})
    oc.save(oc.open("a.zarr", "sst").max(0), "a.zarr/peak", dims=["lat", "lon"])
    found = xr.open_zarr("a.zarr").compute()
    xr.testing.assert_identical(found.sst, sst)
    assert found.modes.sel(time="2000-02-01", mode=2) == 3
    np.testing.assert_array_equal(found.peak, sst.values.max(0))
    with pytest.raises(oc.OutputExistsError, match="other values for the coordinate 'lat'"):
        oc.save(np.ones(3), "a.zarr", key="w", coords={"lat": [1, 2, 3]}, dims=["lat"])
    with pytest.raises(oc.OutputExistsError, match="lat has the size 3"):
        oc.save(np.ones(4), "a.zarr", key="w", dims=["lat"])


@pytest.mark.parametrize(
    "labels",
    [{"dims": ["x"]}, {"dims": ["x", "x"]}, {"attrs": {"f": print}}, {"coords": [[1]] * 2}],
)
def test_labels_that_do_not_fit_are_refused_before_any_work(labels, tmp_path):
    with pytest.raises(oc.OutcoreError, match="save"):
        oc.save(np.eye(2), "a.zarr", **labels)
    assert not list(tmp_path.iterdir())


def test_times_that_xarray_cannot_decode_stay_numbers(sst):
    months = ("time", np.arange(24), {"units": "months since 1960-01-01"})
    sst.assign_coords(time=months).to_netcdf("a.nc")
    with pytest.warns(oc.OutcoreWarning, match="stay numbers"):
        assert oc.open("a.nc").to_xarray().time.values.tolist() == list(range(24))


def test_brackets_alone_are_no_pattern():
    np.save("b1.npy", [1])
    with pytest.raises(FileNotFoundError):
        oc.open("b[1].npy")


def test_anomalies_read_each_months_mean_only_where_it_is_used():
    means = np.random.default_rng(0).random((12, 400, 400), "float32")
    np.save("means.npy", means)
    months = np.arange(36) % 12
    totals = oc.open("means.npy")[months].sum((1, 2))
    assert oc.plan(totals, memory="16MiB").bytes_read < 1.1 * means[months].nbytes
    np.testing.assert_allclose(totals.compute(memory="16MiB"), means[months].sum((1, 2)), 1e-6)


def test_xarray_may_copy_or_extend_a_store(sst):
    oc.save(sst.values, "a.zarr", key="sst", dims=sst.dims, coords=sst.coords, max_tile=5)
    xr.open_zarr("a.zarr").to_zarr("copy.zarr")
    np.testing.assert_array_equal(oc.open("copy.zarr", "sst").compute(), sst)
    sst[:2].to_zarr("a.zarr", append_dim="time")
    np.testing.assert_array_equal(oc.open("a.zarr", "sst").compute(), np.r_[sst, sst[:2]])


def test_saving_a_variable_again_keeps_the_groups_attributes():
    oc.save(np.ones(2), "a.zarr", key="a", dims=["x"])
    zarr.open_group("a.zarr").attrs["title"] = "mine"
    oc.save(np.zeros(2), "a.zarr", overwrite=True, key="a", dims=["x"])
    found = xr.open_zarr("a.zarr")
    assert (found.title, found.a.values.tolist()) == ("mine", [0, 0])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tensor: tensor.to_xarray() * 2,
        lambda tensor: xr.DataArray(tensor * 2),
        lambda tensor: (tensor.to_xarray().chunk() * 2).to_dataset(),
        lambda tensor: xr.DataTree.from_dict({"in": (tensor.to_xarray() * 2).to_dataset()}),
    ],
    ids=["opened", "wrapped", "chunked", "tree"],
)
@pytest.mark.parametrize(("name", "method"), [("a.nc", "to_netcdf"), ("a.zarr", "to_zarr")])
def test_xarray_does_not_write_over_a_tensors_input(name, method, wrap, sst):
    getattr(sst, method)(name)
    lazy = wrap(oc.open(name, "sst"))
    with pytest.raises(oc.OutcoreError, match=rf"{name}.*another path, or call \.load"):
        getattr(lazy, method)(name, mode="w")
    np.testing.assert_array_equal(oc.open(name, "sst").compute(), sst)
    getattr(lazy, method)(f"other-{name}", mode="w")
    getattr(lazy.load(), method)(name, mode="w")
    key = "in/sst" if isinstance(lazy, xr.DataTree) else None
    np.testing.assert_array_equal(oc.open(name, key).compute(), sst * 2)


def test_only_the_group_that_xarray_would_empty_is_guarded(sst):
    sst.to_zarr("a.zarr", group="raw")
    doubled = oc.open("a.zarr", "raw/sst").to_xarray() * 2
    doubled.to_zarr("a.zarr", group="doubled", mode="w")
    for target, group in [("a.zarr", "raw"), (zarr.storage.LocalStore("a.zarr"), None)]:
        with pytest.raises(oc.OutcoreError, match="still to be read"):
            doubled.to_zarr(target, group=group, mode="w")
    doubled.to_zarr("a.zarr", group="raw", mode="a")
    for group in ("raw", "doubled"):
        np.testing.assert_array_equal(xr.open_zarr("a.zarr", group).sst, sst * 2)


def test_the_first_write_of_a_process_is_guarded(sst):
    sst.to_netcdf("a.nc", engine="scipy")
    code = "import outcore as oc, xarray; xarray.DataArray(oc.open('a.nc')).to_netcdf('a.nc')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "still to be read" in done.stderr
    xr.testing.assert_identical(xr.load_dataarray("a.nc"), sst)
