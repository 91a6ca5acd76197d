"""The examples that are whole analyses, each beside the library that usually does the job."""

import runpy

import anndata
import numpy as np
import pytest
import scanpy
import scipy.sparse as sp
import statsmodels.api as sm
import xarray as xr
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge

import outcore as oc
from helpers import ROOT

pytestmark = pytest.mark.filterwarnings("error::outcore.OutcoreWarning", "ignore:zarr v3 autosh")


def make_up(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["made_up"]()


def assert_same_but_for_signs(rows, expected, atol):
    signs = np.sign(np.nansum(rows * expected, axis=1, keepdims=True))
    np.testing.assert_allclose(rows, expected * signs, atol=atol)


def assert_as_in_scanpy(example, output, cells, *source):
    printed = example("single_cell", *source, "-o", output, "--genes", 300, "--components", 3)
    cells = cells()
    cells.X = cells.X.astype(float)
    cells = cells[(cells.X > 0).sum(1) >= 200].copy()
    cells = cells[:, np.ravel((cells.X > 0).sum(0) >= 3)].copy()
    scanpy.pp.normalize_total(cells, target_sum=1e4)
    scanpy.pp.log1p(cells)
    scanpy.pp.highly_variable_genes(cells, n_top_genes=300)
    scanpy.pp.pca(cells, 3, dtype="float64")
    found = anndata.read_zarr(output)
    assert list(found.obs_names) == list(cells.obs_names)
    assert found.var.highly_variable.to_dict() == cells.var.highly_variable.to_dict()
    np.testing.assert_allclose(found.X.toarray(), cells.X.toarray())
    np.testing.assert_allclose(printed["variances"], cells.uns["pca"]["variance"], rtol=1e-6)
    assert_same_but_for_signs(found.obsm["X_pca"].T, cells.obsm["X_pca"].T, 1e-5)


def test_single_cell_on_made_up_counts(example, tmp_path):
    def cells():
        return anndata.read_zarr(tmp_path / "made-up-counts.zarr")

    assert_as_in_scanpy(example, tmp_path / "out.zarr", cells)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_single_cell_on_blood_cells(example, data, tmp_path):
    tables = anndata.read_h5ad(data / "pbmc68k_reduced.h5ad")
    counts = oc.open(data / "pbmc68k_reduced.zarr.zip", "layers/counts").to_scipy()
    cells = anndata.AnnData(sp.csr_matrix(counts), tables.obs, tables.var)
    cells.write_h5ad(tmp_path / "cells.h5ad")
    assert_as_in_scanpy(example, tmp_path / "out.zarr", cells.copy, tmp_path / "cells.h5ad")


def test_climate_modes(example, tmp_path):
    printed = example("climate_modes", "-o", tmp_path / "modes.zarr")
    sst = xr.load_dataarray(tmp_path / "made-up-sst.nc")
    anomalies = sst.groupby("time.month") - sst.groupby("time.month").mean()
    weighted = (anomalies.fillna(0) * np.cos(np.deg2rad(sst.lat)) ** 0.5).values.reshape(120, -1)
    u, s, vh = np.linalg.svd(weighted, full_matrices=False)
    found = xr.open_zarr(tmp_path / "modes.zarr").compute()
    np.testing.assert_allclose(printed["shares of the variance"], (s**2 / (s @ s))[:3])
    patterns = np.where(sst.notnull().any("time").values.ravel(), vh[:3], np.nan)
    assert_same_but_for_signs(found.pattern.values.reshape(3, -1), patterns, 1e-7)
    assert_same_but_for_signs(found.series.values, (u * s).T[:3], 1e-5)
    xr.testing.assert_equal(found.drop_dims("mode").coords.to_dataset(), sst.coords.to_dataset())


def test_genomic_prediction_is_ridge_regression_on_the_markers(example, tmp_path):
    printed = example("genomic_prediction", "-o", tmp_path / "predicted.npy")
    genotypes, phenotypes = make_up("genomic_prediction")
    markers = SimpleImputer(missing_values=-1).fit_transform(genotypes.astype(float))
    is_kept = (abs(markers.mean(0) - 1) <= 0.98) & ((genotypes < 0).mean(0) <= 0.1)
    p, is_known = markers.mean(0)[is_kept] / 2, ~np.isnan(phenotypes)
    centred, mean = markers[:, is_kept] - 2 * p, np.nanmean(phenotypes)
    model = Ridge(2 * p @ (1 - p), fit_intercept=False)
    expected = mean + model.fit(centred[is_known], phenotypes[is_known] - mean).predict(centred)
    assert 0 < printed["markers kept"][0] == is_kept.sum() < 1500
    np.testing.assert_allclose(np.load(tmp_path / "predicted.npy"), expected, atol=1e-9)


def test_regression(example):
    printed, (x, y) = example("regression"), make_up("regression")
    fit = sm.OLS(y, sm.add_constant(x), missing="drop").fit(method="qr")
    np.testing.assert_allclose(printed["coefficients"], fit.params, rtol=1e-7)
    np.testing.assert_allclose(printed["standard errors"], fit.bse, rtol=1e-5)
