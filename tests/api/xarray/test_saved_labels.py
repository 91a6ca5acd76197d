"""xarray and anndata read back what outcore saves, labels included."""

import json
import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr

import outcore as oc

pytestmark = pytest.mark.filterwarnings(
    "error::outcore.OutcoreWarning", "ignore:Consolidated metadata", "ignore:zarr v3 autosharding"
)
DTYPES = ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64", "complex64"]
TEXTS = ["007", "NA", "", "é", "a b", "1e5", "null", "x/y"]


def draw_values(rng, shape, dtype):
    values = np.asarray(rng.integers(0, 4, shape)).astype(dtype)
    if values.dtype.kind in "iu":
        return np.where(values == 3, np.iinfo(dtype).max, values)
    return np.where(values == 3, np.nan, values) if values.dtype.kind == "f" else values


def draw_coordinate(rng, size):
    return [
        rng.permutation(size) + 2**60,
        np.linspace(90, -90, size, dtype="float32"),
        rng.permutation(TEXTS)[:size].astype(object),
        pd.date_range("1969-12-31", periods=size, freq="1001ms"),
        xr.date_range("2000-02-29", periods=size, calendar="360_day", use_cftime=True),
    ][rng.integers(5)]


def assert_strict_json(folder):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    for name in ("zarr.json", ".zattrs", ".zarray", ".zmetadata"):
        for file in folder.rglob(name):
            json.loads(file.read_text(), parse_constant=refuse)


@pytest.mark.parametrize("seed", range(9))
def test_xarray_reads_back_a_data_array(seed, tmp_path):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 6, seed % 4))
    dims = ["time", "lat", "2d"][: len(shape)]
    coords = {dim: draw_coordinate(rng, size) for dim, size in zip(dims, shape, strict=True)}
    coords |= {"depth": ((), 5.5, {"units": "m"}), "area": (dims[:2], rng.random(shape[:2]))}
    attrs = {"units": "°C", "levels": [1, 2], "source": "a\nb"}
    array = xr.DataArray(draw_values(rng, shape, DTYPES[seed]), coords, dims, "t", attrs)
    if version := seed % 3 and 1 + seed % 3:  # It joins a store that xarray wrote.
        array.rename("other").to_zarr("a.zarr", zarr_format=version)
    lazy = array.copy(data=oc.asarray(array.values)) if seed % 2 else array
    for _ in range(2):
        saved = oc.save(lazy, "a.zarr", max_tile=2)
    found = xr.open_zarr("a.zarr", consolidated=True, chunks=None).t.load()
    found.attrs.pop("outcore", None)
    xr.testing.assert_identical(found, array)
    assert found.dtype == array.dtype
    xr.testing.assert_identical(saved.to_xarray().compute(), array)
    assert_strict_json(tmp_path)


@pytest.fixture
def heat():
    return xr.DataArray([[1.0, 2], [3, 4]], {"lat": [-30, 30], "day": ["a", "b"]}, name="heat")


def test_a_reversed_array_does_not_join_under_the_stores_labels(heat):
    heat.to_zarr("a.zarr")
    reverse = oc.open("a.zarr", "heat").to_xarray()[::-1]
    for path, key in [("a.zarr", "again"), ("a.zarr/again", None)]:
        with pytest.raises(oc.OutputExistsError, match=r"'lat'.*reindex_like.*rename"):
            oc.save(reverse, path, key=key)
    oc.save(reverse.reindex_like(heat), "a.zarr", key="again")
    oc.save(reverse.rename(lat="south"), "a.zarr", key="renamed")
    found = xr.open_zarr("a.zarr")
    assert found.again.sel(lat=30, day="a") == found.renamed.sel(south=30, day="a") == 3


def test_given_labels_go_before_the_arrays_own(heat):
    oc.save(heat, "a.zarr", dims=["y", "day"], coords={"day": [1, 2]}, attrs={"units": "K"})
    found = xr.open_zarr("a.zarr").heat
    assert (found.sel(y=30, day=2), found.units) == (4, "K")
    with pytest.raises(oc.OutcoreError, match="call its transpose"):
        oc.save(heat, "b.zarr", dims=["day", "lat"])
    oc.save(heat.transpose(), "b.zarr", dims=["day", "lat"])
    assert xr.open_zarr("b.zarr").heat.sel(lat=30, day="a") == 3


def test_a_table_gets_a_data_arrays_labels(heat):
    oc.save(heat, "a.parquet")
    assert pd.read_parquet("a.parquet").to_dict("list") == {
        "lat": [-30, 30],
        "a": [1, 3],
        "b": [2, 4],
    }
    oc.save(heat.stack(cell=["lat", "day"]), "b.csv")
    assert pd.read_csv("b.csv").set_index(["lat", "day"]).heat[30, "a"] == 3


def test_a_data_array_does_not_join_an_anndata_under_other_names(heat):
    cells = heat.T
    oc.save(np.ones((2, 3)), "c.zarr", obs=pd.DataFrame(index=["b", "a"]))
    with pytest.raises(oc.OutcoreError, match=r"'day'.*\.sel, or give obs="):
        oc.save(cells, "c.zarr/obsm/heat")
    with pytest.raises(oc.OutcoreError, match="'day'"):
        oc.save(cells, "d.zarr", obs=pd.DataFrame(index=["b", "a"]))
    oc.save(cells.sel(day=["b", "a"]), "c.zarr/obsm/heat")
    oc.save(cells, "d.zarr", obs=pd.DataFrame(index=["a", "b"]))
    assert anndata.read_zarr("c.zarr")["a"].obsm["heat"].tolist() == [[1, 3]]
    assert anndata.read_zarr("d.zarr")["a"].X.tolist() == [[1, 3]]


@pytest.mark.parametrize("version", [2, 3])
def test_attributes_are_valid_json_or_refused(version, tmp_path):
    xr.Dataset({"other": ("i", [1, 2])}).to_zarr("a.zarr", zarr_format=version)
    for value in (np.nan, [0, np.float32("inf")]):
        with pytest.raises(oc.OutcoreError, match=r"attrs\['range'\].*as text"):
            oc.save(np.ones(2), "a.zarr/t", dims=["i"], attrs={"range": value})
    attrs = {"range": "nan", "missing_value": np.nan, "_FillValue": -1.0}
    oc.save([-1.0, 2], "a.zarr/t", dims=["i"], attrs=attrs)
    assert_strict_json(tmp_path)
    np.testing.assert_array_equal(xr.open_zarr("a.zarr").t, [np.nan, 2])


@pytest.mark.parametrize("seed", range(9))
def test_anndata_reads_back_a_matrix_with_its_tables(seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(1, 8, 2)
    values = draw_values(rng, (rows, columns), DTYPES[seed])
    obs = pd.DataFrame(
        {
            "type": pd.Categorical(rng.choice(["B", "T", None], rows), ["T", "B"], ordered=True),
            "count": pd.array(rng.choice([2**60 + 1, None], rows), "Int64"),
            "note": rng.permutation(TEXTS)[:rows],
        },
        pd.Index(rng.permutation(TEXTS)[:rows], name="barcode"),
    )
    tables = {"obs": obs} if seed % 3 else {"var": obs}
    values = values if seed % 3 else values.T
    matrix = sp.csr_array(values) if seed % 2 and values.dtype != "float16" else values
    oc.save(matrix, "c.zarr", max_tile=3, **tables)
    oc.save(matrix, "c.zarr/layers/same", max_tile=3)
    cells = anndata.read_zarr("c.zarr")
    for found in (cells.X, cells.layers["same"]):
        assert sp.issparse(found) == sp.issparse(matrix)
        dense = found.toarray() if sp.issparse(found) else found
        np.testing.assert_array_equal(dense, values, strict=True)
    given, other = (cells.obs, cells.var) if seed % 3 else (cells.var, cells.obs)
    pd.testing.assert_frame_equal(given, obs, check_dtype=False, check_index_type=False)
    assert list(other.index) == list(map(str, range(columns)))


def test_rows_without_a_table_are_named_in_little_memory():
    rows, var = 300_000, pd.DataFrame(index=["a"])
    oc.save(np.ones((1, 1)), "warm.zarr", var=var)
    tracemalloc.start()
    try:
        oc.save(oc.eye(rows, 1, dtype="int8"), "c.zarr", var=var)
        assert (
            tracemalloc.get_traced_memory()[1] < 25 * rows
        )  # One text takes more than twice that.
    finally:
        tracemalloc.stop()
    assert anndata.read_zarr("c.zarr").obs_names[-1] == str(rows - 1)


def test_a_large_data_array_over_a_tensor_stays_lazy(tmp_path):
    array = xr.DataArray(oc.eye(1000), {"x": np.arange(1000)}, ["x", "y"], name="v") * 2
    assert oc.asarray(array)._node is array.data._node
    oc.save(array, tmp_path / "lazy.zarr", memory="32MiB")
    assert xr.open_zarr(tmp_path / "lazy.zarr").v.sel(x=7).sum() == 2
