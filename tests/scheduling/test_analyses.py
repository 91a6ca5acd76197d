"""Imports and probes are done once a process, and a job resumes with its own."""

import anndata
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import outcore as oc
from outcore.scheduling import analyses, lowering
from outcore.storage.formats.compressed import Compressed
from outcore.storage.formats.matrix_market.read import MatrixMarket

MATRIX = sp.random_array((3000, 3000), density=0.008, format="csr", rng=0)
WRITERS = {
    "a.mtx": scipy.io.mmwrite,
    "a.npz": sp.save_npz,
    "a.h5ad": lambda path, matrix: anndata.AnnData(matrix).write_h5ad(path),
}


@pytest.fixture
def count_calls(monkeypatch):
    def count(owner, name, calls):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: calls.append(name) or real(*a))
        return calls

    return count


@pytest.fixture
def imports(count_calls):
    return count_calls(MatrixMarket, "batches", count_calls(Compressed, "batches", []))


@pytest.mark.parametrize("memory", ["6MiB", "200MiB"], ids=["to a store", "to memory"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_imported_once_until_it_changes(name, memory, imports, tmp_path):
    options = {"memory": memory, "threads": 1}
    for scale in (1, 2):
        WRITERS[name](tmp_path / name, MATRIX * scale)
        saved = oc.save(oc.open(tmp_path / name).sum(0), tmp_path / f"{scale}.zarr", **options)
        np.testing.assert_allclose(saved.compute(), MATRIX.sum(0) * scale)
        rows = oc.open(tmp_path / name).sum(1)
        np.testing.assert_allclose(rows.compute(**options), MATRIX.sum(1) * scale)
        saved = oc.save(rows, tmp_path / f"{scale}.npy", **options)
        np.testing.assert_allclose(saved.compute(), MATRIX.sum(1) * scale)
        assert len(imports) == scale


def test_only_the_latest_imports_are_kept(tmp_path, scratch, monkeypatch):
    monkeypatch.setattr(analyses, "MOST_KEPT", 2)
    for number in range(4):
        sp.save_npz(tmp_path / f"{number}.npz", MATRIX, compressed=False)
        oc.open(tmp_path / f"{number}.npz").sum().compute(memory="6MiB")
    assert len(list(scratch.iterdir())) == 2


def test_a_probe_runs_once_and_again_only_for_other_values(count_calls):
    probes, matrix = count_calls(lowering, "_probe", []), MATRIX.copy()
    square = oc.asarray(matrix) @ matrix
    oc.plan(square)
    assert square.compute().nnz == (matrix @ matrix).nnz
    assert len(probes) == 1
    matrix.indices[matrix.indptr[:-1]] = 0
    assert square.compute().nnz == (matrix @ matrix).nnz
    assert len(probes) == 2


def test_a_job_resumes_with_the_probe_that_it_began_with(count_calls, tmp_path, monkeypatch):
    probes, square = count_calls(lowering, "_probe", []), oc.asarray(MATRIX) @ MATRIX
    with monkeypatch.context() as patch:
        patch.setattr("outcore.scheduling.jobs.outputs.Output.finish", None)
        with pytest.raises(TypeError):
            oc.save(square, tmp_path / "out")
    analyses.shelf.clear()
    assert oc.save(square, tmp_path / "out").compute().nnz == (MATRIX @ MATRIX).nnz
    assert len(probes) == 1
