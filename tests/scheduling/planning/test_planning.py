"""Budgets, refusals, fusion and sharing."""

import gc
import re
import subprocess
import sys
import textwrap
import tracemalloc
import weakref

import dask
import numpy as np
import pytest
import scipy.sparse as sp
import threadpoolctl
import zarr

import outcore as oc
from cases import CASES, assert_right
from helpers import ROOT, positive_definite
from outcore.graph.core import cost


def names(plan):
    return [stage.name for stage in plan.stages]


@pytest.fixture
def matrix(tmp_path):
    np.save(tmp_path / "a.npy", positive_definite(np.random.default_rng(0), 1500))
    return oc.open(tmp_path / "a.npy")


def test_views_and_elementwise_ops_are_fused_into_their_reader(matrix):
    plan = oc.plan(
        oc.cholesky((2 * matrix.T[::-1, ::-1]).astype("float32")), memory="1GiB", threads=1
    )
    assert names(plan) == ["cholesky"]


def test_a_subexpression_written_twice_is_computed_once(matrix):
    plan = oc.plan(oc.cholesky(matrix + 1).sum(), oc.logdet(oc.cholesky(matrix + 1)))
    assert names(plan).count("cholesky") == 1


def test_equal_numbers_of_different_kinds_are_not_merged():
    x = oc.asarray(np.int8([100]))
    results = oc.compute(x * 2, x * 2.0, 1 / (x * 0.0), 1 / (x * -0.0))
    assert [result.item() for result in results] == [-56, 200, np.inf, -np.inf]


def test_a_costly_expression_with_several_readers_is_evaluated_once(matrix):
    costly, cheap = np.exp(np.sin(matrix)), matrix.T
    assert "exp" in names(oc.plan(np.cumsum(costly, 0), np.cumsum(costly, 1)))
    shared = oc.plan(costly.sum(0), costly.max(1))
    assert shared.bytes_read + shared.bytes_written < 1.05 * matrix.nbytes
    assert oc.plan(cheap.sum(0), cheap.max(1)).bytes_written < matrix.nbytes / 100


def test_a_very_deep_graph():
    x = oc.asarray(np.zeros(3))
    for _ in range(3000):
        x = x + 1
    np.testing.assert_array_equal(x.compute(), [3000] * 3)


def test_only_the_tiles_that_are_wanted_are_computed(matrix):
    product, options = matrix @ (matrix + 1), {"max_tile": 500}
    assert oc.plan(product[:9, :9], **options).flops < oc.plan(product, **options).flops / 8


def test_intermediates_go_to_the_disk_only_if_memory_is_short(matrix, scratch):
    seen = []

    def looking(block):
        seen.append(any(scratch.iterdir()))
        return block

    total = oc.map_blocks(looking, oc.cholesky(matrix).sum(0), dtype="float64").sum()
    ample, short = total.compute(memory="1GiB"), total.compute(memory="16MiB")
    assert ample == pytest.approx(short)
    assert (seen[0], seen[-1]) == (False, True)
    assert not any(scratch.iterdir())


def test_a_persisted_tensor_keeps_its_scratch_only_while_it_is_used(matrix, scratch):
    doubled = 2 * oc.cholesky(matrix).persist()
    assert names(oc.plan(doubled)) == ["multiply"]
    assert doubled[0, 0].item() == pytest.approx(2 * matrix[0, 0].item() ** 0.5)
    del doubled
    gc.collect()
    assert not any(scratch.iterdir())


@pytest.mark.parametrize("max_tile", [None, 100])
def test_a_run_holds_on_to_no_memory_until_the_collector_comes(max_tile, matrix):
    gc.disable()
    try:
        result = weakref.ref(oc.cholesky(matrix[:400, :400]).compute(max_tile=max_tile).base)
        assert result() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{"memory": "2MiB"}, {"memory": "150MiB", "workers": 2}])
def test_a_refusal_names_a_budget_that_does(options):
    rows = np.broadcast_to(oc.asarray(1.0), (4, 2**21))
    tensor = oc.map_blocks(np.sort, rows, whole_axes=1, dtype="float64")
    with pytest.raises(oc.BudgetError, match="map_blocks does not fit") as refusal:
        oc.plan(tensor, **options)
    needed = re.search(r"at least (\d+MiB)", str(refusal.value)).group(1)
    plan = oc.plan(tensor, **options | {"memory": needed})
    assert plan.peak_memory <= plan.memory


def test_fewer_tasks_run_at_once_rather_than_refusing():
    rows = np.broadcast_to(oc.asarray(1.0), (64, 2**19))
    tensor = oc.map_blocks(np.sort, rows, whole_axes=1, dtype="float64")
    assert 1 <= oc.plan(tensor, memory="100MiB", threads=16).threads <= 3


def test_a_result_too_large_for_the_caller_points_to_save():
    with pytest.raises(oc.BudgetError, match=r"7\.28 TiB.*oc\.save"):
        oc.eye(10**6).compute()


@pytest.mark.parametrize(
    "options",
    [
        {"memory": "lots"},
        {"memory": ""},
        {"memory": -1},
        {"max_tile": 0},
        {"max_tile": 2.5},
        {"client": "tcp://127.0.0.1:1"},
        {"sparse_kernel": "mkl"},
        {"workers": 2},
        {"memroy": "1GiB"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(oc.OutcoreError, match=next(iter(options))):
        oc.eye(2).compute(**options)


def test_options_come_from_dasks_config(matrix):
    with dask.config.set({"outcore.max-tile": 100, "outcore.memory": "99MiB"}):
        plan = oc.plan(oc.cholesky(matrix), max_tile=64)
    assert (plan.stages[0].tile, plan.memory) == ((64, 64), 99 * 2**20)


def test_a_plan_for_a_thousand_workers_stays_small():
    kernel = oc.pairwise(np.subtract.outer, np.broadcast_to(oc.asarray(1.0), 10**6))
    plan = oc.plan(oc.cholesky(kernel), memory="16GiB", workers=1000)
    assert plan.tasks <= 500_000
    assert plan.edges <= 5 * plan.tasks
    assert plan.flops == pytest.approx(1e18 / 3, rel=0.02)


def test_memory_does_not_grow_with_the_inner_dimension():
    def peak(inner):
        a = np.broadcast_to(oc.asarray(np.float32(1)), (4096, inner))
        return oc.plan(oc.sparse_matmul(a, a.T + 1), memory="128MiB", threads=1).peak_memory

    assert peak(10**8) <= 128 * 2**20
    assert peak(10**5) <= 128 * 2**20


def test_importing_changes_no_global_setting():
    script = """
        import logging, os, warnings, dask, numpy as np, scipy.sparse, scipy.linalg, threadpoolctl
        def settings():
            threads = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
            handlers = logging.root.handlers[:]
            return dict(os.environ), repr(dask.config.config), np.geterr(), handlers, threads
        before = settings()
        import outcore as oc
        oc.cholesky(np.eye(3)).compute(memory="1GiB")
        assert settings() == before
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, cwd=ROOT)


def test_every_task_has_one_blas_thread_whichever_thread_ran_before():
    def blas_threads(block):
        pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        return np.full(block.shape, max(pool["num_threads"] for pool in pools))

    seen = oc.map_blocks(blas_threads, np.ones(2), dtype=int)
    with threadpoolctl.threadpool_limits(2):
        assert (seen.compute().max(), oc.submit(seen).result().max()) == (1, 1)
        assert blas_threads(np.ones(1)) == 2


@pytest.mark.parametrize("memory", range(14, 40, 2))
def test_ids_in_large_chunks_are_not_decoded_again_for_each_small_piece(memory, tmp_path):
    ids = np.sort(np.random.default_rng(0).integers(0, 700_000, 540_000))
    zarr.create_array(tmp_path / "ids", data=ids, chunks=(108_001,))
    product = oc.segment_prod(np.ones(len(ids), "float32"), oc.open(tmp_path / "ids"))
    assert oc.plan(product, threads=2, memory=f"{memory}MiB").bytes_read < 16 * ids.nbytes


def test_light_tiles_share_tasks_but_those_of_a_users_function_do_not(tmp_path):
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(2**31)
    data = oc.immutable_const(tmp_path / "a.bin", "float32", 2**29)
    (light,) = oc.plan(data + 1, threads=2).stages
    (unknown,) = oc.plan(oc.map_blocks(np.negative, data, dtype="float32"), threads=2).stages
    assert 16 <= light.tasks < light.tiles
    assert unknown.tasks == unknown.tiles


@pytest.mark.parametrize("memory", ["64KiB", "256KiB"])
def test_advice_allows_for_tiles_that_grow_with_the_budget(memory):
    matrix = sp.random_array((300, 700), density=0.9, rng=np.random.default_rng(0))
    product = oc.matmul(np.ones((64, 300)), matrix)
    with pytest.raises(oc.BudgetError, match="does not fit") as refusal:
        oc.plan(product, memory=memory)
    plan = oc.plan(product, memory=re.search(r"at least (\d+MiB)", str(refusal.value)).group(1))
    assert plan.peak_memory <= plan.memory <= 32 * 2**20


def test_planning_takes_memory_by_the_task_and_not_by_the_row():
    total = (oc.eye(3 * 10**6) + 1).sum()
    oc.plan(oc.eye(3).sum())
    tracemalloc.start()
    try:
        oc.plan(total, memory="64MiB", threads=2)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("op", [np.sum, lambda x: x + 1, lambda x: x @ x.T])
def test_a_run_of_too_many_tiles_is_refused_before_they_are_listed(op, tmp_path):
    zarr.create_array(tmp_path / "z", shape=(2**30, 2**30), chunks=(64, 64), dtype="float32")
    with pytest.raises(oc.BudgetError, match="the limit is 2,000,000"):
        oc.plan(op(oc.open(tmp_path / "z")), memory="1GiB")


def test_an_empty_tensor_has_no_tiles_however_long_its_other_axis(tmp_path):
    empty = oc.asarray(np.empty((0, 2**59))) + 1
    assert empty.compute().shape == oc.save(empty, tmp_path / "out").shape == (0, 2**59)


def test_a_cap_that_no_tile_reaches_changes_nothing(matrix):
    for tensor in (matrix @ matrix, oc.cholesky(matrix), matrix + 1):
        plans = [oc.plan(tensor, memory="64MiB", threads=4, max_tile=cap) for cap in (None, 2**30)]
        assert plans[0].stages == plans[1].stages


@pytest.mark.parametrize(
    "name",
    [
        *("sum", "prod", "max", "matmul", "gram_complex", "sparse_dense", "sparse_gram"),
        *("segment_prod", "unsorted_sum", "cholesky", "cholesky_complex"),
    ],
)
def test_partials_give_the_same_values(name, monkeypatch):
    monkeypatch.setattr(cost, "FLOPS_PER_SECOND", 1.0)  # Every tile is now too long for one task.
    monkeypatch.setattr(cost, "READ_BYTES_PER_SECOND", 1e3)
    case, options = CASES[name], {"max_tile": 9, "threads": 16}
    arrays = case.inputs(np.random.default_rng(0), 60)
    tensor = case.op(*map(oc.asarray, arrays))
    assert any(each.endswith("_partial") for each in names(oc.plan(tensor, **options)))
    assert_right(case, arrays, tensor.compute(**options))
