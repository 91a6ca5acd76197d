"""A save into another program's group, or over its file, is readable by it or is refused."""

import re

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from faults import watched_save

import outcore as oc

anndata, xarray = pytest.importorskip("anndata"), pytest.importorskip("xarray")
pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore:Writing zarr v2", "ignore:zarr v3 autosharding"
)
COUNTS = np.float32([[1, 2, 0], [3, 0, 4]])


@pytest.fixture
def assert_refused(tmp_path):
    """Checks that a save is refused with and without overwrite, and that it touches nothing."""

    def state():
        return {path: path.stat().st_mtime_ns for path in (tmp_path, *tmp_path.rglob("*"))}

    def check(tensor, path, message, **options):
        before = state()
        for overwrite in (False, True):
            with pytest.raises(oc.OutputExistsError, match=message) as caught:
                oc.save(tensor, path, overwrite, **options)
            assert "overwrite" not in str(caught.value)
        assert state() == before

    return check


def write_cells(version):
    cells = anndata.AnnData(sp.csr_array(COUNTS))
    if hasattr(anndata.settings, "zarr_write_format"):
        with anndata.settings.override(zarr_write_format=version):
            cells.write_zarr("c.zarr")
    else:
        anndata.io.write_elem(zarr.open_group("c.zarr", zarr_format=version), "/", cells)
        zarr.consolidate_metadata("c.zarr")


@pytest.mark.parametrize("consolidated", [False, True])
def test_xarray_reads_what_joins_its_group(consolidated):
    dataset = xarray.Dataset({"t": ("dim_0", [1.0, 2, 3]), "u": ("x", [9.0])})
    dataset.to_zarr("g.zarr", zarr_format=3, consolidated=consolidated)
    oc.save(np.int32([5, 6, 7]), "g.zarr/t", overwrite=True, max_tile=2)
    oc.save(np.eye(3), "g.zarr/new")
    found = xarray.open_zarr("g.zarr", consolidated=consolidated, chunks=None)
    assert (found.t.values.tolist(), found.u.values.tolist()) == ([5, 6, 7], [9])
    np.testing.assert_array_equal(found.new.values, np.eye(3))
    assert watched_save(np.eye(3), "g.zarr/new") is None


def test_what_xarray_could_not_read_is_refused(assert_refused):
    dataset = xarray.Dataset({"t": ("x", [1.0, 2, 3]), "u": ("dim_0", [4.0, 5])})
    dataset.to_zarr("v2.zarr", zarr_format=2)
    dataset.to_zarr("v3.zarr", zarr_format=3)
    assert_refused(np.ones(3), "v2.zarr/t", r"dimensions \['x'\]")
    assert_refused(np.ones(2), "v2.zarr/new", "expect Zarr v2", key="inner")
    assert_refused(np.ones(3), "v3.zarr/t", r"dimensions \['x'\]")
    assert_refused(np.ones(3), "v3.zarr/new", "dim_0 has the size 2 in u")
    assert_refused(sp.eye_array(2), "v3.zarr/new", "cannot decode")
    assert_refused(np.ones(2), "v3.zarr/u", "expect Zarr there", format="npy")
    assert_refused(np.ones(2), "v3.zarr/deeper/new", "is not a group")
    assert_refused(np.ones(2), "v3.zarr/t/c", "inside the array")
    for name in ("v2.zarr", "v3.zarr"):
        assert_refused(np.ones(2), name, "would lose t, u")


@pytest.mark.parametrize("version", [2, 3])
def test_anndata_reads_what_joins_its_group(version):
    write_cells(version)
    oc.save(oc.open("c.zarr") * 2, "c.zarr/layers/twice", format="anndata")
    oc.save(np.log1p(oc.open("c.zarr")), "c.zarr/X", format="anndata", overwrite=True)
    cells = anndata.read_zarr("c.zarr")
    np.testing.assert_allclose(cells.X.toarray(), np.log1p(COUNTS), rtol=1e-6)
    np.testing.assert_array_equal(cells.layers["twice"].toarray(), COUNTS * 2)
    np.testing.assert_array_equal(oc.open("c.zarr").todense().compute(), cells.X.toarray())


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
def test_anndata_reads_a_dense_array_in_its_v3_group():
    write_cells(3)
    oc.save(COUNTS + 1, "c.zarr/X", overwrite=True)
    oc.save(np.ones((2, 5)), "c.zarr/obsm/pca")
    cells = anndata.read_zarr("c.zarr")
    np.testing.assert_array_equal(cells.X, COUNTS + 1)
    np.testing.assert_array_equal(cells.obsm["pca"], np.ones((2, 5)))


@pytest.mark.parametrize("version", [2, 3])
def test_what_anndata_could_not_read_is_refused(version, assert_refused):
    write_cells(version)
    for key, values, message in [
        ("/X", COUNTS.T, r"starts with \(2, 3\)"),
        ("/varm/loadings", COUNTS, r"starts with \(3,\)"),
        ("/counts", COUNTS, "keeps tensors at X"),
        ("/obs", COUNTS, "keeps tensors at X"),
        ("/obs/total", COUNTS, "inside AnnData's dataframe"),
        ("/X/data", COUNTS, "inside the array"),
        ("", COUNTS, "would lose X, .*obs"),
    ]:
        assert_refused(values, f"c.zarr{key}", message, format="anndata")
    assert_refused(oc.asarray(COUNTS, "bfloat16"), "c.zarr/X", "cannot decode")


def test_a_member_that_is_a_link_is_checked_and_listed(assert_refused, tmp_path):
    xarray.Dataset({"t": ("dim_0", [1.0, 2]), "u": ("dim_0", [3.0, 4])}).to_zarr("g.zarr")
    (tmp_path / "g.zarr/t").rename("elsewhere")
    (tmp_path / "g.zarr/t").symlink_to(tmp_path / "elsewhere")
    assert_refused(np.ones(3), "g.zarr/t", "dim_0 has the size 2 in u")
    oc.save(np.int8([5, 6]), "g.zarr/t", overwrite=True)
    assert xarray.open_zarr("g.zarr", chunks=None).t.values.tolist() == [5, 6]


def test_another_programs_array_is_not_replaced_by_a_file(assert_refused):
    zarr.create_array("counts", data=COUNTS)
    assert_refused(COUNTS, "counts", "its readers could not open npy", format="npy")


def test_a_group_of_outcores_own_stores_takes_any_store():
    oc.save(np.ones(2), "g.zarr", key="a")
    oc.save(sp.eye_array(3), "g.zarr/b")
    with pytest.raises(oc.OutputExistsError, match="a group that holds a, b"):
        oc.save(np.ones(2), "g.zarr")
    assert oc.open("g.zarr", key="b").sum().compute() == 3


@pytest.mark.parametrize("format", [None, "anndata"])
def test_a_file_is_not_replaced_by_a_folder(format, assert_refused, tmp_path):
    (tmp_path / "c.xyz").write_text("years of work")
    assert_refused(COUNTS, "c.xyz", "its readers could not open", format=format)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *((f"o.{end}", None) for end in ("nc", "FEATHER", "safetensors", "h5", "pt", "csv.gz")),
        *[("o.h5ad", "anndata"), ("o.npy", "zarr"), ("o.npy", "bin"), ("o.zarr", "npy")],
    ],
)
def test_a_name_gets_its_format_or_an_error(name, format, tmp_path):
    with pytest.raises(oc.OutcoreError, match=rf"{name}.*; (end the name in|use one of) ") as info:
        oc.save(COUNTS, name, overwrite=True, format=format)
    assert not list(tmp_path.iterdir())
    advised = re.search(r"(?:in|of) (\.\w+)", str(info.value))[1]
    saved = oc.save(COUNTS, f"o{advised}", format=format)
    np.testing.assert_array_equal(saved.todense().compute(), COUNTS)


def test_the_advice_for_netcdf_works():
    with pytest.raises(oc.OutcoreError, match=r"to_xarray\(\).to_netcdf"):
        oc.save(COUNTS, "o.nc")
    oc.asarray(COUNTS).to_xarray().to_netcdf("o.nc")
    np.testing.assert_array_equal(xarray.load_dataarray("o.nc"), COUNTS)


@pytest.mark.parametrize("name", ["o.nc", "o.safetensors", "o.parquet"])
def test_a_store_under_a_false_name_still_opens(name, tmp_path):
    oc.save(COUNTS, "o.zarr")
    (tmp_path / "o.zarr").rename(name)
    np.testing.assert_array_equal(oc.open(name).compute(), COUNTS)


def test_a_table_replaces_a_store_that_had_its_name(tmp_path):
    oc.save(COUNTS, "o.zarr")
    (tmp_path / "o.zarr").rename("o.parquet")
    oc.save(oc.open("o.parquet") + 1, "o.parquet", overwrite=True)
    np.testing.assert_array_equal(pd.read_parquet("o.parquet"), COUNTS + 1)


@pytest.mark.parametrize("name", ["g.npz", "g.mtx"])
def test_a_sparse_product_that_fills_in_is_still_written_as_sparse(name):
    matrix = sp.random_array((500, 50), density=0.5, rng=0)
    x = oc.asarray(matrix)
    oc.save(x.T @ x, name)
    found = sp.load_npz(name) if name == "g.npz" else scipy.io.mmread(name, spmatrix=False)
    np.testing.assert_allclose(found.toarray(), (matrix.T @ matrix).toarray())


@pytest.mark.filterwarnings("error::outcore.OutcoreWarning")
def test_true_names_are_quiet():
    for name, format in [
        ("run.v2", None),
        ("a.zarr", "anndata"),
        ("a.dat", "bin"),
        ("a.gz", "mtx"),
    ]:
        for values in (COUNTS, COUNTS + 1):
            oc.save(values, name, overwrite=True, format=format)
    oc.save(COUNTS, "a.mm")
    with open("a.mm", "rb") as file:
        np.testing.assert_array_equal(scipy.io.mmread(file, spmatrix=False), COUNTS)


@pytest.mark.filterwarnings("error::anndata.OldFormatWarning")
@pytest.mark.parametrize("version", [2, 3])
def test_results_join_an_anndata_with_no_format_given(version):
    write_cells(version)
    counts = oc.open("c.zarr")
    oc.save(counts * 2, "c.zarr/layers/twice")
    oc.save(counts @ np.ones((3, 5)), "c.zarr/obsm/X_pca", max_tile=2)
    oc.save(counts.todense() + 1, "c.zarr/X", overwrite=True)
    cells = anndata.read_zarr("c.zarr")
    np.testing.assert_array_equal(cells.X, COUNTS + 1)
    np.testing.assert_array_equal(cells.layers["twice"].toarray(), COUNTS * 2)
    np.testing.assert_array_equal(cells.obsm["X_pca"], COUNTS @ np.ones((3, 5)))
    assert watched_save(np.ones((2, 2)), "c.zarr/obsp/near") is not None
    assert watched_save(np.ones((2, 2)), "c.zarr/obsp/near") is None


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_anndata_reads_a_new_store_with_its_tables(kind):
    obs = pd.DataFrame({"type": pd.Categorical(["B", "T"]), "n": [1, 2]}, index=["007", "NA"])
    var = pd.DataFrame(index=list("abc"))
    for _ in range(2):
        saved = oc.save(kind(COUNTS), "new.zarr", obs=obs, var=var)
    oc.save(np.ones((2, 4)), "new.zarr/obsm/X_pca")
    cells = anndata.read_zarr("new.zarr")
    pd.testing.assert_frame_equal(cells.obs, obs, check_index_type=False, check_categorical=False)
    assert (list(cells.var_names), cells.obsm["X_pca"].shape) == (list("abc"), (2, 4))
    for matrix in (cells.X, saved.to_scipy(), oc.open("new.zarr").to_scipy()):
        np.testing.assert_array_equal(sp.csr_array(matrix).toarray(), COUNTS)
    with pytest.raises(oc.OutcoreError, match="obs has 3 rows"):
        oc.save(kind(COUNTS), "other.zarr", obs=var, var=var)
