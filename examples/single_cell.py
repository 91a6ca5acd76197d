"""From counts to principal components: filter, normalise, choose genes, PCA, and write back.

    python single_cell.py cells.h5ad -o result.zarr [--key layers/counts] [--memory 512MiB]

The input is an AnnData, in HDF5 or Zarr, of sparse counts. The output is an AnnData for scanpy.
Only the tables of cells and genes are held in memory. It needs the anndata extra.
"""

import argparse
from pathlib import Path

import anndata
import dask
import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp
import zarr

import outcore as oc

LEAST_GENES, LEAST_CELLS = 200, 3


def read_tables(path: Path) -> list[pd.DataFrame]:
    root = zarr.open_group(path, mode="r") if path.is_dir() else h5py.File(path)
    return [anndata.io.read_elem(root[name]) for name in ("obs", "var")]


def choose_variable_genes(scaled: oc.Tensor, count: int) -> np.ndarray:
    """Mark the genes that vary most among those of a similar mean (Satija et al., 2015)."""
    mean, variance = oc.compute(scaled.mean(0), scaled.var(0, ddof=1))
    dispersion = pd.Series(np.log(variance / mean))
    peers = dispersion.groupby(pd.cut(np.log1p(mean), 20), observed=True)
    # A gene that is alone in its bin gets the score 1, as in scanpy.
    score = ((dispersion - peers.transform("mean")) / peers.transform("std")).fillna(1)
    return (score >= score.nlargest(count).min()).to_numpy()


def analyse(source: Path, key: str, output: Path, genes: int, components: int) -> None:
    counts, (obs, var) = oc.open(source, key), read_tables(source)
    good_cells = (np.count_nonzero(counts, 1) >= LEAST_GENES).compute()
    good_genes = (np.count_nonzero(counts[good_cells], 0) >= LEAST_CELLS).compute()
    kept = counts[np.ix_(good_cells, good_genes)].astype("float64")
    scaled = (kept * (1e4 / kept.sum(1, keepdims=True))).persist()
    is_variable = choose_variable_genes(scaled, genes)
    var = var[good_genes].assign(highly_variable=is_variable)
    logged = oc.save(np.log1p(scaled), output, obs=obs[good_cells], var=var)
    u, s, _ = oc.svd(logged[:, is_variable], components, center=True)
    oc.save(u * s, output / "obsm/X_pca", overwrite=True)
    print("cells and genes:", *logged.shape)
    print("variances:", *(s**2 / (len(u) - 1)).compute())


def write_made_up(path: Path) -> None:
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.4, 1, (4, 900))[rng.integers(4, size=600)] * rng.uniform(0.5, 2, (600, 1))
    oc.save(sp.csr_array(rng.poisson(rates)), path, obs=pd.DataFrame(index=map(str, range(600))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cells", nargs="?", type=Path, help="without it, cells are made up")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--key", default="X")
    parser.add_argument("--genes", type=int, default=2000)
    parser.add_argument("--components", type=int, default=50)
    parser.add_argument("--memory", default="512MiB")
    arguments = parser.parse_args()
    source = arguments.cells or arguments.output.with_name("made-up-counts.zarr")
    with dask.config.set({"outcore.memory": arguments.memory}):
        if not arguments.cells:
            write_made_up(source)
        analyse(source, arguments.key, arguments.output, arguments.genes, arguments.components)
