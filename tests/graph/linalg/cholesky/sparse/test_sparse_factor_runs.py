"""What a sparse factor promises about plans, memory, clusters and resuming."""

import pickle
import re
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest
import scipy.sparse as sp
from dask.utils import parse_bytes
from scipy.sparse.linalg import cg

import outcore as oc
from outcore.api.core.options import new_session
from outcore.api.running.calls import compute_in
from outcore.graph.linalg.cholesky.sparse import (
    analysis,
    caller_memory,
    factorization,
    inverse,
    steps,
    sweeps,
    views,
)
from sparse_matrices import fill_pattern, grid_laplacian, shuffle
from strict_runs import shuffle_tasks


@pytest.fixture(scope="module")
def cube():
    return fill_pattern(shuffle(grid_laplacian(22, 22, 22)))


def planned_nonzeros(plan):
    return int(re.search(r"has ([\d,]+) non-zeros", " ".join(plan.remarks))[1].replace(",", ""))


def test_the_plan_has_the_exact_nonzeros_and_does_no_numeric_work(monkeypatch):
    factor = oc.cho_factor(fill_pattern(shuffle(grid_laplacian(9, 9, 9))))
    nonzeros = factor.lower.compute().nnz
    monkeypatch.setattr(factorization.SupernodalFactor, "compute", None)
    plan = oc.plan(factor)
    assert planned_nonzeros(plan) == nonzeros
    assert "in the calling process" in " ".join(plan.remarks)
    assert plan.stages[-1].bytes_written > 8 * nonzeros
    assert sorted(factor.permutation.compute()) == list(range(729))


@pytest.mark.parametrize("max_tile", [None, 100])
def test_the_plan_states_what_the_caller_holds_for_a_factor_with_heavy_fill(max_tile):
    half = sp.random_array((10_000, 10_000), density=4e-4, rng=0)
    factor = oc.cho_factor(half + half.T + 50 * sp.eye_array(10_000))
    oc.plan(oc.cho_factor(shuffle(grid_laplacian(9, 9))))  # This loads the compiled loops.
    tracemalloc.start()
    try:
        plan = oc.plan(factor, memory="256MiB", threads=2, max_tile=max_tile)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    stated = parse_bytes(re.search(r"takes about (.*) in the calling", " ".join(plan.remarks))[1])
    assert stated / 5 < peak < stated


def test_an_analysis_that_the_caller_cannot_hold_is_refused_before_it_starts(cube, monkeypatch):
    monkeypatch.setattr(
        caller_memory, "find_memory_limit", lambda: caller_memory.process_memory() + 2**22
    )
    monkeypatch.setattr(analysis, "find_analysis", None)
    with pytest.raises(oc.BudgetError, match=r"MiB in the calling process.*\.cg\(a, b\)"):
        oc.plan(oc.cho_factor(cube))
    x, failure = cg(oc.asarray(cube), cube.sum(1))
    assert not failure
    np.testing.assert_allclose(x, 1, rtol=0.01)


@pytest.mark.parametrize("max_tile", [None, 16])
def test_the_planned_flops_of_a_full_matrix_are_a_third_of_its_cube(max_tile):
    factor = oc.cho_factor(fill_pattern(sp.csr_array(np.ones((240, 240)))))
    assert oc.plan(factor, max_tile=max_tile).flops == pytest.approx(240**3 / 3, rel=1e-3)


def test_a_factor_with_more_than_2_31_nonzeros_is_planned_within_the_budget():
    size = 70_000
    pattern = sp.coo_array((np.ones(size), (np.arange(size), np.zeros(size, int))), (size, size))
    a = sp.csr_array(pattern + size * sp.eye_array(size))
    plan = oc.plan(oc.cho_factor(a, "natural"), workers=2, memory="512MiB")
    assert planned_nonzeros(plan) == size * (size + 1) // 2 > 2**31
    assert plan.flops == pytest.approx(size**3 / 3, rel=1e-3)
    assert plan.peak_memory < 512 * 2**20 < 8 * 2**31 < plan.bytes_written


def test_a_budget_that_is_too_small_is_refused(cube):
    with pytest.raises(oc.BudgetError, match="cho_factor does not fit"):
        oc.plan(oc.cho_factor(cube), memory="100KiB")


@pytest.mark.parametrize("part", ["factor", "solve", "inverse_diagonal", "lower"])
def test_tasks_keep_to_their_planned_memory_and_reads(cube, part, monkeypatch):
    options = {"memory": "6MiB", "threads": 1}
    factor = oc.cho_factor(cube)
    if part == "factor":
        result = factor.logdet()
    else:
        stored, b = factor.persist(**options), np.ones((cube.shape[0], 5))
        result = {
            "solve": stored.solve(b),
            "inverse_diagonal": stored.inverse_diagonal(),
            "lower": stored.lower[:, :600].sum(),
        }[part]
    result.compute(**options)  # This compiles the kernels.
    kind = {
        "factor": factorization.SupernodalFactor,
        "solve": sweeps.SparseSweep,
        "inverse_diagonal": inverse.SelectedInverse,
        "lower": views.LowerTiles,
    }[part]
    compute, shares = kind.compute, []

    def measure(stage, *arguments):
        tracemalloc.start()
        try:
            return compute(stage, *arguments)
        finally:
            shares.append(tracemalloc.get_traced_memory()[1] / stage.peak)
            tracemalloc.stop()

    monkeypatch.setattr(kind, "compute", measure)
    session, runs = new_session("compute", options), []
    session.watchers = [lambda run: nullcontext(runs.append(run))]
    compute_in(session, [result])
    assert len(shares) > 10
    assert 0.1 < max(shares) <= 1
    assert 0.7 < runs[-1].bytes_read / runs[-1].plan.bytes_read < 1.15
    if part == "solve":
        factor_bytes = oc.plan(factor, **options).stages[-1].bytes_written
        assert runs[-1].bytes_read < 2.3 * factor_bytes


def test_the_bits_are_the_same_with_partials_in_any_order_and_on_a_cluster(client, monkeypatch):
    monkeypatch.setattr(steps, "_LEAST_PARTIAL_FLOPS", 0)
    a = fill_pattern(shuffle(grid_laplacian(11, 11, 11)))
    factor, b = oc.cho_factor(a), np.arange(1331.0)
    results = factor.solve(b), factor.inverse_diagonal(), factor.logdet()

    def list_stages(**options):
        return [stage.name for stage in oc.plan(factor, max_tile=48, **options).stages]

    assert "cho_factor_partial" in list_stages(threads=2)
    assert "cho_factor_partial" not in list_stages(threads=1)
    expected = oc.compute(*results, max_tile=48, threads=1)
    assert abs(a @ expected[0] - b).max() < 1e-10
    found = [oc.compute(*results, max_tile=48, client=client)]
    for threads in (2, 16):
        with shuffle_tasks(threads):
            found.append(oc.compute(*results, max_tile=48, threads=threads))
    for values in found:
        assert [each.tobytes() for each in values] == [each.tobytes() for each in expected]


def test_a_factor_that_was_persisted_on_a_cluster_solves_there(client, cube):
    stored, b = oc.cho_factor(cube).persist(client=client), np.ones(cube.shape[0])
    assert abs(cube @ stored.solve(b).compute(client=client) - b).max() < 1e-12


def test_a_task_carries_neither_the_matrix_nor_the_analysis(cube):
    from outcore.scheduling.computing import plan_saving
    from outcore.scheduling.running.programs import pickle_stage

    large = fill_pattern(shuffle(grid_laplacian(150, 150)))
    session = new_session("plan", {"workers": 2}, also=("workers",))
    solution = oc.cho_factor(large).solve(np.ones(large.shape[0]))
    stages = plan_saving(session, [solution._node]).lowered.stages
    for stage in stages:
        if stage.name != "upload":
            assert len(pickle_stage(stage, stage, dict.fromkeys(stages))) < 2 * large.shape[0]


def test_a_second_matrix_with_the_same_pattern_reuses_the_analysis(monkeypatch):
    pattern, b = shuffle(grid_laplacian(12, 11), seed=5), np.ones(132)
    oc.cho_factor(fill_pattern(pattern)).logdet().compute()
    monkeypatch.setattr(analysis, "analyse", None)
    second = fill_pattern(pattern, seed=1)
    assert abs(second @ oc.cho_factor(second).solve(b).compute() - b).max() < 1e-13


def test_a_persisted_factor_needs_neither_the_matrix_nor_the_analysis(tmp_path, monkeypatch):
    a, b = fill_pattern(shuffle(grid_laplacian(12, 11))), np.ones(132)
    sp.save_npz(tmp_path / "a.npz", a)
    stored = oc.cho_factor(oc.open(tmp_path / "a.npz")).persist(max_tile=8)
    solution = pickle.loads(pickle.dumps(stored.solve(b)))
    (tmp_path / "a.npz").unlink()
    monkeypatch.setattr(analysis, "analyse", None)
    assert abs(a @ solution.compute() - b).max() < 1e-13


def test_a_saved_solution_resumes_at_the_task(tmp_path, monkeypatch):
    a, b = fill_pattern(shuffle(grid_laplacian(8, 8, 8))), np.ones(512)
    solution, options = oc.cho_factor(a).solve(b), {"max_tile": 16, "threads": 1}
    compute, made = factorization.SupernodalFactor.compute, []

    def fail_once(stage, coord, *rest):
        made.append(coord)
        if len(made) == 20:
            raise KeyboardInterrupt
        return compute(stage, coord, *rest)

    expected = solution.compute(**options)
    monkeypatch.setattr(factorization.SupernodalFactor, "compute", fail_once)
    with pytest.raises(KeyboardInterrupt):
        oc.save(solution, tmp_path / "x.zarr", **options)
    saved = oc.save(solution, tmp_path / "x.zarr", **options)
    assert len(made) == len(set(made)) + 1
    assert saved.compute().tobytes() == expected.tobytes()


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_solve_can_be_compiled(is_stored):
    a = fill_pattern(shuffle(grid_laplacian(12, 11)))
    factor = oc.cho_factor(a).persist() if is_stored else oc.cho_factor(a)
    solve = oc.compile(factor.solve, np.zeros(132))
    for b in np.ones(132), np.arange(132.0):
        assert abs(a @ solve(b) - b).max() < 1e-11
