"""Imports and probes are done once a process, and a job resumes with its own."""

import os

import anndata
import dask.array as da
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import outcore as oc
from outcore.scheduling import analyses, lowering
from outcore.scheduling.planning import lower
from outcore.storage.files.local import LocalLocation
from outcore.storage.formats.in_memory import dask as lazy_arrays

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
    return count_calls(analyses, "import_entries", count_calls(lower, "load_arrays", []))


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
        sp.save_npz(tmp_path / f"{number}.npz", MATRIX.tocoo(), compressed=False)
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
    analyses.cache.clear()
    assert oc.save(square, tmp_path / "out").compute().nnz == (MATRIX @ MATRIX).nnz
    assert len(probes) == 1


@pytest.mark.parametrize("memory", ["6MiB", "200MiB"], ids=["to a store", "to memory"])
def test_a_file_of_the_same_size_and_time_is_imported_again(memory, tmp_path):
    for scale in (1, 2):
        sp.save_npz(tmp_path / "a.npz", MATRIX * scale, compressed=False)
        os.utime(tmp_path / "a.npz", (1, 1))
        total = oc.open(tmp_path / "a.npz").sum().compute(memory=memory)
        assert total == pytest.approx(MATRIX.sum() * scale)


def test_an_import_that_was_cleaned_away_is_made_again(tmp_path, scratch):
    sp.save_npz(tmp_path / "a.npz", MATRIX)
    oc.open(tmp_path / "a.npz").sum().compute(memory="6MiB")
    next(scratch.glob("*/import-*/c/0/0/0")).unlink()
    assert oc.open(tmp_path / "a.npz").sum().compute(memory="6MiB") == pytest.approx(MATRIX.sum())


def test_kept_imports_leave_most_of_the_disk_free(tmp_path, scratch, monkeypatch):
    monkeypatch.setattr(LocalLocation, "free_bytes", lambda self: 8 * 2**20)
    for number in range(4):  # Each import takes a little under 1 MiB.
        sp.save_npz(tmp_path / f"{number}.npz", MATRIX.tocoo(), compressed=False)
        oc.open(tmp_path / f"{number}.npz").sum().compute(memory="6MiB")
    assert len(list(scratch.iterdir())) == 2


def test_a_job_needs_no_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    sp.save_npz(tmp_path / "a.npz", MATRIX)
    total = oc.open(tmp_path / "a.npz").sum()
    oc.plan(total, memory="6MiB")
    monkeypatch.setattr(os, "link", refuse)
    assert oc.save(total, tmp_path / "out", memory="6MiB").item() == pytest.approx(MATRIX.sum())


@pytest.mark.parametrize("is_made_from_kept", [True, False])
def test_a_store_is_repaired_whatever_import_is_kept(is_made_from_kept, tmp_path):
    def keep_smaller_import(is_wanted):
        analyses.cache.clear()
        if is_wanted:
            doubled.sum().compute(memory="3MiB", threads=1)

    sp.save_npz(tmp_path / "a.npz", MATRIX.tocoo(), compressed=False)
    doubled = oc.open(tmp_path / "a.npz") * 2
    keep_smaller_import(is_made_from_kept)
    oc.save(doubled, tmp_path / "out", memory="8MiB", threads=1)
    (tmp_path / "out/c/0/0/0").unlink()
    keep_smaller_import(not is_made_from_kept)
    repaired = oc.save(doubled, tmp_path / "out", memory="8MiB", threads=1)
    assert repaired.sum().item() == pytest.approx(2 * MATRIX.sum())


def test_a_probe_can_follow_reductions_that_were_rewritten():
    x = np.arange(1000.0)
    t = oc.asarray(x)
    for statistic in (lambda v: v.var(), lambda v: (v + 1).max() + (v > 3).sum() + v.std()):
        product = (oc.asarray(MATRIX) * statistic(t)) @ MATRIX
        assert product.sum().item() == pytest.approx((MATRIX @ MATRIX).sum() * statistic(x))


def test_no_later_call_relies_on_a_probe_of_a_users_function(count_calls):
    probes = count_calls(lowering, "_probe", [])
    square = oc.map_blocks(lambda block: block, oc.asarray(MATRIX)) @ MATRIX
    oc.plan(square)
    oc.plan(square)
    assert len(probes) == 2


@pytest.mark.parametrize("memory", ["6MiB", "200MiB"], ids=["to a store", "to memory"])
def test_a_dask_array_is_not_computed_only_to_name_its_import(memory, count_calls):
    blocks = da.from_array(MATRIX, chunks=(300, -1), asarray=False, meta=MATRIX[:0, :0])
    total = oc.asarray(blocks).sum()
    hashed = count_calls(lazy_arrays._Lazy, "fingerprint", [])
    assert total.compute(memory=memory) == pytest.approx(MATRIX.sum())
    assert not hashed
