"""What every op promises: the right result at any tiling, an honest plan, and resuming."""

import tracemalloc
import zlib
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
from declared_reads import check_declarations
from faults import save_with_progress
from partial_runs import split_every_tile

import cases
import outcore as oc
from cases import assert_right, stored
from helpers import dense
from outcore.kernels.jit import compile as compiling
from outcore.scheduling.planning import overlap
from outcore.scheduling.running import threads
from strict_runs import send_stages, shuffle_tasks

CASES = cases.CASES | cases.FACTOR_CASES | cases.ANALYSIS_CASES | cases.UNSORTED_CASES
pytestmark = pytest.mark.parametrize("name", CASES)


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@check_declarations()
def test_matches_the_reference_at_random_tilings(name, rng):
    case = CASES[name]
    for seed, max_tile in enumerate((None, *rng.integers(4, 24, 2).tolist())):
        arrays = case.inputs(rng, int(rng.integers(20, 42)))
        untouched = [array.copy() for array in arrays]
        splitting = split_every_tile() if max_tile else nullcontext()
        with shuffle_tasks(seed), send_stages(), splitting:
            result = case.op(*map(oc.asarray, arrays)).compute(max_tile=max_tile)
        assert_right(case, arrays, result)
        for array, copy in zip(arrays, untouched, strict=True):
            np.testing.assert_array_equal(dense(array), dense(copy))


def test_tasks_hold_and_move_what_the_plan_says(name, rng, tmp_path, on_task, monkeypatch):
    # Overlap has memory of its own, and would let two tasks be traced at once.
    monkeypatch.setattr(overlap, "_SPARE_SHARE", 0)
    # Python 3.11 can crash if tracing starts while a thread does.
    monkeypatch.setattr(threads, "_THREADS_FROM_SECONDS", np.inf)
    case, options = CASES[name], {"memory": "24MiB", "threads": 1}
    arrays = case.inputs(rng, 1300)
    tensor = case.op(*stored(arrays, tmp_path, memory="12MiB"))
    case.op(*map(oc.asarray, case.inputs(rng, 200))).compute(max_tile=150)  # loads the kernels
    excess = {}

    def measured(run, stage, coords):
        tracemalloc.start()
        try:
            receipt = run()
            # Python's own objects are not planned; they come out of the budget's margin.
            if (peak := tracemalloc.get_traced_memory()[1]) > stage.peak + 2**18:
                excess[stage.name] = peak, stage.peak
        finally:
            tracemalloc.stop()
        return receipt

    plan = oc.plan(tensor, **options)
    on_task(measured)
    monkeypatch.setattr(compiling, "_compile", compiler := Mock(wraps=compiling._compile))
    result, run = save_with_progress(tensor, tmp_path / "out", **options)
    if excess and compiler.called:
        # The small run above did not need some kernel, so Numba's own memory was traced.
        excess.clear()
        save_with_progress(tensor, tmp_path / "again", **options)
    assert_right(case, arrays, result.compute())
    assert not excess
    assert plan.peak_memory <= 24 * 2**20
    # One stage's reads that straddle another's slabs fetch a little more than is planned.
    is_estimate = any("estimated from a sample" in remark for remark in plan.remarks)
    slack = 2 if is_estimate else 1.05 if len(plan.stages) == 1 else 1.15
    assert run.bytes_read <= slack * plan.bytes_read
    if len(plan.stages) == 1 and not plan.stages[0].is_bound:
        assert run.bytes_read >= 0.95 * plan.bytes_read
    assert run.bytes_written == pytest.approx(plan.bytes_written, rel=0.5 * is_estimate, abs=0)


def test_planning_runs_no_op(name, rng, tmp_path, on_task):
    case, ran = CASES[name], set()
    inputs = stored(case.inputs(rng, 40), tmp_path)
    tensor = case.op(*inputs)
    on_task(lambda run, stage, coords: ran.add(stage.name) or run())
    assert oc.plan(tensor, max_tile=16).tasks > 0
    # Only a sparse result's size and a sparse factor's fill are probed.
    probes = {"sum", "sum_partial", "count_terms", "count_terms_partial", "occupancy"}
    # A scan over very many unsorted ids also counts them, and `tosparse` its non-zeros.
    assert ran <= (probes if inputs[0].is_sparse else {"count_buckets", "count_nonzero"})


@split_every_tile()
@shuffle_tasks(0)
def test_resumes_at_the_tile_with_the_same_bits(name, rng, tmp_path, on_task):
    case, options = CASES[name], {"max_tile": 11, "threads": 1}
    tensor = case.op(*stored(case.inputs(rng, 40), tmp_path))
    expected, whole = save_with_progress(tensor, tmp_path / "whole", **options)
    made = []

    def crash_midway(run, stage, coords):
        if (stage.name, stage.shape) in planned and len(made) >= whole.tiles_computed // 2:
            raise KeyboardInterrupt
        made.extend(coords if (stage.name, stage.shape) in planned else ())
        return run()

    planned = {(stage.name, stage.shape) for stage in whole.plan.stages}
    on_task(crash_midway)
    with pytest.raises(KeyboardInterrupt):
        oc.save(tensor, tmp_path / "out", **options)
    on_task(lambda run, stage, coords: run())
    result, rest = save_with_progress(tensor, tmp_path / "out", **options | {"threads": 2})
    assert rest.tiles_computed == whole.tiles_computed - len(made)
    assert dense(result.compute()).tobytes() == dense(expected.compute()).tobytes()
    assert not (tmp_path / "out.outcore-job").exists()


# Last, so that no scheduler runs in this process while allocations are traced above.
@pytest.mark.integration
def test_matches_the_reference_on_workers(name, rng, client, tmp_path, scratch):
    case = CASES[name]
    arrays = case.inputs(rng, 97)
    tensor = case.op(*map(oc.asarray, arrays))
    kept = list(scratch.iterdir()) if name == "nonzero" else []  # Its positions are persisted.
    assert_right(case, arrays, tensor.compute(client=client))
    assert_right(
        case, arrays, oc.save(tensor, tmp_path / "out", client=client, max_tile=64).compute()
    )
    assert list(scratch.iterdir()) == kept
