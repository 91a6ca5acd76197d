"""The budget covers Numba and what the calling process holds, or the call is refused."""

import re
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest

import outcore as oc
from outcore.scheduling import lowering

MiB = 2**20
PRELUDE = """
import re, sys
import numpy as np, scipy.sparse as sp, outcore as oc
def resident(field):
    return next(int(x.split()[1]) / 1024 for x in open("/proc/self/status") if x.startswith(field))
def start_measuring():
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = resident("VmRSS")
    return lambda: resident("VmHWM") - before
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


def run_in_new_process(code, folder):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def ones(*shape):
    return np.broadcast_to(oc.asarray(1.0), shape)


def find_advice(refusal):
    return re.search(r"at least (\d+MiB)", str(refusal.value))[1]


@on_linux
def test_numba_counts_until_it_is_loaded(tmp_path):
    code = """
        import pytest
        matrix = oc.asarray(sp.eye_array(1000)) * 2
        total = oc.segment_sum(np.ones(2**23), np.arange(2**23) // 8)
        assert oc.save(matrix, "a.zarr", memory="32MiB").sum().compute(memory="32MiB") == 2000
        for tensor in matrix, matrix @ np.ones(1000), total:
            with pytest.raises(oc.BudgetError, match="loads Numba") as refusal:
                tensor.compute(memory="64MiB")
        assert "numba" not in sys.modules
        advice = int(re.search(r"at least (\\d+)MiB", str(refusal.value))[1])
        assert oc.plan(total, memory=advice * 2**20).peak_memory > 120 * 2**20
        growth = start_measuring()
        assert total.compute(memory=advice * 2**20, threads=2).sum() == 2**23
        assert growth() <= advice < 240
        assert total.compute(memory="64MiB").sum() == 2**23
    """
    run_in_new_process(code, tmp_path)


@on_linux
@pytest.mark.integration
def test_a_script_of_several_runs_stays_within_their_budget(tmp_path):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "a.npy", rng.random((6000, 6000), "float32"))
    code = """
        a = oc.open("a.npy")
        np.cumsum(a[:9], 0).compute()
        growth = start_measuring()
        for tensor in 2 * [a.T + a, a[:, :600] @ a[:600], np.exp(a.astype(float)).T, a.cumsum(0)]:
            tensor.persist(memory="256MiB", threads=2)
        assert growth() <= 256, growth()
    """
    run_in_new_process(code, tmp_path)


def test_the_task_graph_counts_against_the_budget():
    tensor = oc.map_blocks(np.negative, ones(10_000), dtype=float)
    with pytest.raises(oc.BudgetError, match="in a run of 10,000 tasks") as refusal:
        oc.plan(tensor, memory="16MiB", max_tile=1)
    plan = oc.plan(tensor, memory=find_advice(refusal), max_tile=1)
    assert (
        10_000 * 3072 <= plan.driver_memory <= plan.peak_memory + 4 * MiB <= plan.memory + 4 * MiB
    )


def test_tiles_that_nothing_reads_do_not_count():
    product = ones(40_000, 8) @ (ones(8, 40_000) + 1)
    assert product[:50, :50].compute(memory="16MiB", max_tile=100)[0, 0] == 16


def test_a_plan_for_a_cluster_states_the_drivers_memory(monkeypatch):
    tensor = oc.map_blocks(np.negative, ones(3000), dtype=float)
    options = {"memory": "1GiB", "workers": 2, "max_tile": 1}
    assert re.search(r"a worker, and 9.\d+ MiB in the driver", repr(oc.plan(tensor, **options)))
    monkeypatch.setattr(lowering, "free_memory", lambda: 5 * MiB)
    with pytest.raises(oc.BudgetError, match=r"in the calling process.*in parts"):
        oc.plan(tensor, **options)
    assert oc.plan(tensor[:1000], **options).driver_memory < 5 * MiB


HUGE = {
    "segments": lambda: oc.unsorted_segment_sum(np.ones(3), [0, 1, 2**40], 2**40 + 1),
    "elementwise": lambda: ones(2**46) + 1,
    "function": lambda: oc.map_blocks(np.negative, ones(2**40), dtype=float),
    "scan": lambda: np.cumsum(ones(2**23, 2**23), 1),
    "product": lambda: ones(2**20, 2**20) @ (ones(2**20, 2**20) + 1),
    "triangle": lambda: oc.tril(ones(2**23, 2**23)),
    "cholesky": lambda: oc.cholesky(oc.eye(2**21) + 1),
    "sparse": lambda: oc.eye(2**40, sparse=True) * 2,
}


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_run_is_refused_at_once(name):
    started = time.process_time()
    with pytest.raises(oc.BudgetError):
        oc.plan(HUGE[name](), memory="256MiB", threads=2)
    assert time.process_time() - started < 2
