"""Saving, opening, resuming and repairing a `Factor`, and the commands that do so."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from commands import outcore
from faults import save_with_progress

import outcore as oc
from helpers import dense, drawing
from outcore.display.tile_maps import TileMaps
from outcore.graph.linalg.cholesky.sparse import analysis, factorization
from outcore.scheduling import analyses
from outcore.storage.files.locate import locate
from outcore.storage.formats.numpy.npz_writing import write_sparse_npz
from outcore.storage.tiles import metadata
from sparse_matrices import PATTERNS, fill_pattern, grid_laplacian, shuffle

pytestmark = pytest.mark.filterwarnings("error::outcore.OutcoreWarning")
# These stores are never made again: they stand for files that users hold.
FORMAT_2 = Path(__file__).parents[2] / "scheduling" / "jobs" / "stores" / "format-2"
A = fill_pattern(PATTERNS["square"]())
each_kind = pytest.mark.parametrize("convert", [sp.csr_array, dense])


def save_watched(factor, path="f.zarr", **options):
    return save_with_progress(factor, path, **{"max_tile": 8, "threads": 1} | options)


def read_chunks(path):
    return {f.relative_to(path): f.read_bytes() for f in Path(path, "c").rglob("*") if f.is_file()}


def assert_factors(factor, a):
    a, b = dense(a), np.arange(float(a.shape[0]))
    assert isinstance(factor, oc.Factor)
    assert (factor.shape, factor.dtype) == (a.shape, a.dtype)
    x, logdet, lower, order, variances = oc.compute(
        oc.cho_solve(factor, b),
        oc.logdet(factor),
        factor.lower,
        factor.permutation,
        factor.inverse_diagonal(),
    )
    for found, expected in [
        (a @ x, b),
        (logdet, np.linalg.slogdet(a)[1]),
        (dense(lower) @ dense(lower).conj().T, a[np.ix_(order, order)]),
        (variances, np.linalg.inv(a).diagonal().real),
    ]:
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


@each_kind
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_save_and_open_give_a_factor(convert, dtype):
    a = convert(fill_pattern(PATTERNS["square"](), dtype))
    edge = 8 if sp.issparse(a) else 60
    plan = oc.plan(oc.cho_factor(a), max_tile=edge, threads=1)
    saved, _ = save_watched(oc.cho_factor(a), max_tile=edge)
    assert sum(map(len, read_chunks("f.zarr").values())) == plan.stages[-1].bytes_written
    assert_factors(oc.open("f.zarr"), a)
    assert float(saved.error()) < 1e-15
    with pytest.raises(oc.OutcoreError, match="does not hold the matrix"):
        oc.open("f.zarr").error()
    again, run = save_watched(oc.cho_factor(a))
    assert (type(again), run.tiles_computed) == (type(saved), 0)
    for other in oc.cho_factor(2 * a), oc.cholesky(a):
        with pytest.raises(oc.OutcoreError, match="not this job's result"):
            oc.save(other, "f.zarr")


@pytest.mark.parametrize("size", [0, 1])
def test_the_smallest_factors_are_saved(size):
    oc.save(oc.cho_factor(a := 4 * sp.eye_array(size, format="csr")), "f.zarr")
    assert_factors(oc.open("f.zarr"), a)


@each_kind
def test_a_stored_factor_is_copied_by_saving_it(convert):
    oc.save(
        oc.cho_factor(convert(A)).persist(max_tile=8 if convert is sp.csr_array else 60), "f.zarr"
    )
    assert oc.plan(oc.open("f.zarr")).flops == 0
    oc.submit(oc.open("f.zarr"), "group.zarr", key="f").result()
    shutil.rmtree("f.zarr")
    assert_factors(oc.open("group.zarr", "f").persist(), A)


@pytest.mark.parametrize("name", ["sparse", "dense"])
def test_the_released_format_opens(name):
    assert_factors(oc.open(FORMAT_2 / f"{name}-factor.zarr"), shuffle(grid_laplacian(6, 6)))


@each_kind
def test_a_store_in_a_newer_format_is_refused(convert, monkeypatch):
    oc.save(oc.cho_factor(convert(A)), "f.zarr")
    assert zarr.open_array("f.zarr", mode="r")[:].any()
    monkeypatch.setattr(metadata, "FORMAT_VERSION", metadata.FORMAT_VERSION - 1)
    with pytest.raises(oc.OutcoreError, match="upgrade outcore"):
        oc.open("f.zarr")


def test_records_are_never_taken_for_a_tensor_or_for_another_size():
    oc.save(oc.cho_factor(A), "f.zarr")
    with pytest.raises(oc.OutcoreError, match="unzip it"):
        oc.open(shutil.make_archive("f", "zip", "f.zarr"))
    metadata.finish(metadata.open_store(locate("f.zarr")), {"factor": {"size": 5}})
    with pytest.raises(oc.IntegrityError, match="does not describe"):
        oc.open("f.zarr").solve(np.ones(5)).compute()


def test_a_save_resumes_at_the_task_with_the_same_ordering(monkeypatch):
    _, whole = save_watched(oc.cho_factor(A), "whole.zarr")
    compute, made = factorization.SupernodalFactor.compute, []

    def fail_once(stage, coord, *rest):
        made.append(coord)
        if len(made) == 9:
            raise KeyboardInterrupt
        return compute(stage, coord, *rest)

    monkeypatch.setattr(factorization.SupernodalFactor, "compute", fail_once)
    with pytest.raises(KeyboardInterrupt):
        save_watched(oc.cho_factor(A))
    analyses.cache.clear()
    monkeypatch.setattr(analysis, "analyse", None)
    save_watched(oc.cho_factor(A), threads=2)
    assert len(made) == whole.plan.stages[-1].tiles + 1
    assert read_chunks("f.zarr") == read_chunks("whole.zarr")


@pytest.mark.parametrize("record", [0, 7])
def test_damage_is_found_and_only_that_record_is_repaired(record):
    save_watched(oc.cho_factor(A))
    sound, file = read_chunks("f.zarr"), Path(f"f.zarr/c/{record}/0")
    file.write_bytes(b"\xff" + file.read_bytes()[1:])
    with pytest.raises(oc.IntegrityError, match="outcore verify"):
        oc.open("f.zarr").logdet().compute()
    assert f"c/{record}/0 cannot be read" in outcore("verify f.zarr", 1).output
    analyses.cache.clear()
    assert save_watched(oc.cho_factor(A))[1].tiles_computed == 1
    assert read_chunks("f.zarr") == sound


def test_a_factor_is_not_repaired_with_another_ordering(monkeypatch):
    # The mirror image of a grid's order gives records of the very same sizes.
    a, dissect = fill_pattern(grid_laplacian(20, 20)), analysis.dissect
    order = save_watched(oc.cho_factor(a), max_tile=24)[0].permutation.compute()
    assert order.tolist() != sorted(order)
    Path("f.zarr/c/1/0").unlink()
    analyses.cache.clear()
    monkeypatch.setattr(analysis, "dissect", lambda graph: 399 - dissect(graph))
    with pytest.raises(oc.InputChangedError, match="overwrite=True"):
        save_watched(oc.cho_factor(a))
    assert_factors(oc.save(oc.cho_factor(a), "f.zarr", overwrite=True), a)


@pytest.mark.parametrize("store", [lambda f: f, oc.Factor.persist, lambda f: oc.save(f, "f.zarr")])
def test_only_a_dense_factor_has_a_gradient(store):
    a = oc.asarray(A)
    factor = store(oc.cho_factor(a))
    for y in factor.logdet(), factor.solve(np.ones(A.shape[0])).sum() + a.sum():
        with pytest.raises(oc.OutcoreError, match=r"sparse or low-rank factor .* has no grad"):
            oc.grad(y, [a])
    shutil.rmtree("f.zarr", ignore_errors=True)
    a = oc.asarray(A.toarray())
    factor = store(oc.cho_factor(a))
    gradient = oc.grad(factor.logdet(), [a])[0].compute()
    np.testing.assert_allclose(gradient, np.linalg.inv(A.toarray()), atol=1e-12)


def test_cholesky_points_to_cho_factor_only_when_the_fill_is_heavy():
    oc.plan(oc.cholesky(grid_laplacian(200, 200)))
    with pytest.warns(oc.OutcoreWarning, match=r"oc\.cho_factor .* reorders"):
        oc.plan(oc.cholesky(shuffle(grid_laplacian(200, 200))))


@pytest.mark.parametrize("shape", [(0, 3), (4, 5), (60, 70)])
def test_scipy_reads_a_saved_npz(shape):
    a = sp.random_array(shape, density=0.02, dtype="complex64", rng=0)
    saved, loaded = oc.save(a, "a.npz", max_tile=16), sp.load_npz("a.npz")
    assert (type(loaded), loaded.dtype, loaded.shape) == (sp.csr_array, a.dtype, shape)
    assert np.array_equal(loaded.toarray(), a.toarray())
    assert np.array_equal(dense(saved.compute()), a.toarray())


def test_a_npz_is_written_within_the_budget():
    a = sp.random_array((3000, 3000), density=0.04, rng=0, format="csr")
    oc.save(a, "a.zarr", max_tile=500)
    tracemalloc.start()
    try:
        write_sparse_npz(metadata.open_store(locate("a.zarr")), locate("a.npz"), 2**21)
        assert tracemalloc.get_traced_memory()[1] < 2**21 < a.data.nbytes
    finally:
        tracemalloc.stop()
    assert (sp.load_npz("a.npz") != a).nnz == 0


def test_the_commands_factor_and_solve():
    b = np.arange(float(A.shape[0]))
    np.save("b.npy", b)
    oc.save(A, "a.mtx")
    assert "The factor has" in outcore("factor a.mtx -o f.zarr --dry-run").output
    printed = outcore("factor a.mtx -o f.zarr --quiet --report r.json").output
    assert float(printed.split()[-1]) == pytest.approx(np.linalg.slogdet(A.toarray())[1])
    assert json.loads(Path("r.json").read_text())["status"] == "finished"
    outcore("solve f.zarr b.npy -o x.npy")
    assert abs(A @ np.load("x.npy") - b).max() < 1e-10
    assert "(156, 156)" in outcore("info f.zarr").output
    assert "sparse Cholesky factor" in outcore("info f.zarr").output
    assert "is sound" in outcore("verify f.zarr").output
    for line, status, message in [
        ("solve a.mtx b.npy -o y.npy", 2, "not a factor"),
        ("solve f.zarr f.zarr -o y.npy", 1, "not a tensor"),
        ("factor a.mtx -o g.mtx", 1, "cannot hold a Factor"),
        ("factor a.mtx -o g.zarr --dense", 2, "leave out --dense"),
        ("convert b.npy b.npz", 1, "use .npy"),
    ]:
        assert message in outcore(line, status).output


def test_the_views_show_the_pattern_and_the_tree():
    factor = oc.cho_factor(A)
    assert "<img" not in factor._repr_html_()
    saved, run = save_watched(factor)
    assert "fill-opacity" in drawing(saved)
    assert repr(saved) == "<Factor of a sparse 156 × 156 float64 matrix, from f.zarr>"
    root = run.plan.stages[-1].tiles - 1
    Path(f"f.zarr/c/{root}/0").unlink()
    rows = TileMaps(save_watched(factor)[1]).current()[-1]["map"]
    assert rows[0].endswith("d")
    assert "." not in rows[0]
    assert set("".join(rows[4:])) <= {"s", "."}
    assert "s" in rows[-1]


def kernel_matrix(size=260):
    points = np.random.default_rng(0).random(size)
    return oc.add_diagonal(oc.pairwise(lambda a, b: np.exp(-9 * (a[:, None] - b) ** 2), points), 1)


def test_a_low_rank_factor_is_saved_copied_and_described():
    a = kernel_matrix()
    factor = oc.cho_factor(a, tolerance=1e-12)
    plan = oc.plan(factor, max_tile=70)
    assert "estimated from a sample" in plan.remarks[0]
    saved, run = save_watched(factor, max_tile=70)
    size = sum(map(len, read_chunks("f.zarr").values()))
    assert size == pytest.approx(plan.stages[-1].bytes_written, rel=0.2)
    assert size < run.bytes_written < size + 2**14
    assert float(saved.error()) < 1e-13
    oc.save(oc.open("f.zarr"), "copy.zarr")
    assert_factors(oc.open("copy.zarr"), a.compute())
    assert zarr.open_array("f.zarr", mode="r")[:].any()
    assert save_watched(factor, max_tile=70)[1].tiles_computed == 0
    with pytest.raises(oc.OutcoreError, match="not this job's result"):
        oc.save(oc.cho_factor(a, tolerance=1e-10), "f.zarr")
    with pytest.raises(oc.OutcoreError, match="does not hold the matrix"):
        oc.open("f.zarr").solve(np.ones(260), refine=True)
    assert "fill-opacity" in drawing(saved)
    assert repr(saved) == "<Factor of a 260 × 260 float64 matrix in low-rank tiles, from f.zarr>"
    drawn = TileMaps(run).current()[-1]
    assert drawn["map"] == ["d...", "dd..", "ddd.", "dddd"]
    assert [row[i] for i, row in enumerate(drawn["shades"])] == ["9"] * 4
    assert "0" < drawn["shades"][3][0] < "7"
    metadata.finish(metadata.open_store(locate("f.zarr")), {"factor": {"size": 5}})
    with pytest.raises(oc.IntegrityError, match="does not describe"):
        oc.open("f.zarr").logdet().compute()


def test_the_released_low_rank_format_opens():
    stored = oc.open(FORMAT_2 / "low-rank-factor.zarr")
    assert_factors(stored, kernel_matrix(130).compute())


def test_a_low_rank_factor_has_the_same_bits_anywhere_and_after_repairing(client):
    factor = oc.cho_factor(kernel_matrix(1100), tolerance=1e-9)
    lower = [
        save_watched(factor, f"{at}.zarr", max_tile=None, **options)[0].lower.compute().tobytes()
        for at, options in enumerate(
            [{}, {"threads": 5, "memory": "300MiB"}, {"client": client, "threads": None}]
        )
    ]
    assert len(set(lower)) == 1
    sound = read_chunks("0.zarr")
    Path("0.zarr/c/1/0").unlink()
    assert "c/1/0 cannot be read" in outcore("verify 0.zarr", 1).output
    save_watched(factor, "0.zarr", max_tile=None)
    assert read_chunks("0.zarr") == sound


def test_the_commands_with_a_tolerance():
    points = np.linspace(0, 1, 1100)
    np.save("a.npy", a := np.exp(-abs(points[:, None] - points)) + np.eye(1100))
    np.save("b.npy", points)
    assert (
        "estimated from a sample"
        in outcore("factor a.npy -o f.zarr --tolerance 1e-9 --dry-run").output
    )
    printed = outcore("factor a.npy -o f.zarr --tolerance 1e-9 --quiet").output
    assert float(printed.split()[-1]) == pytest.approx(np.linalg.slogdet(a)[1], abs=1e-5)
    outcore("solve f.zarr b.npy -o x.npy")
    assert abs(a @ np.load("x.npy") - points).max() < 1e-8
    assert "low-rank Cholesky factor" in outcore("info f.zarr").output
    assert "1.0 on average" in outcore("info f.zarr").output
    assert "is sound" in outcore("verify f.zarr").output
    assert "tolerance is 2.0" in outcore("factor a.npy -o g.zarr --tolerance 2", 1).output
