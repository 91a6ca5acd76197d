"""METIS runs in a child process, so that a signal stops the caller cleanly."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import outcore as oc
from outcore.graph.linalg.cholesky.sparse import analysis, matrix
from sparse_matrices import grid_laplacian

# It has no main guard, and orders in a daemonic process, which may start no `multiprocessing` one.
SCRIPT = """
import multiprocessing, signal, sys
import scipy.sparse as sp
from outcore.graph.linalg.cholesky.sparse import analysis, matrix
from sparse_matrices import grid_laplacian

def stop(*_):
    sys.exit(42)

graph = matrix.build_graph(sp.tril(grid_laplacian(60, 60, 60), format="csr"))
multiprocessing.current_process().daemon = True
signal.signal(signal.SIGTERM, stop)
print("ordering", flush=True)
analysis.dissect(graph)
"""


def test_a_child_gives_the_order_that_this_process_would(monkeypatch):
    graph = matrix.build_graph(grid_laplacian(40, 40))
    from_child = analysis.dissect(graph)
    monkeypatch.setattr(analysis, "_MOST_ORDERED_HERE", np.inf)
    monkeypatch.setattr(subprocess, "run", None)
    assert analysis.dissect(graph).tolist() == from_child.tolist() != sorted(from_child)


def test_a_failed_child_is_reported(monkeypatch, tmp_path):
    a = grid_laplacian(41, 40)
    pytest.importorskip("pymetis")  # This process keeps the real one.
    (tmp_path / "pymetis.py").write_text("raise MemoryError('no room')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(oc.JobStoppedError, match=r"METIS .*no room.*give an `ordering`"):
        oc.plan(oc.cho_factor(a))
    assert oc.plan(oc.cho_factor(a, ordering="natural")).tasks


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends an orphan")
@pytest.mark.parametrize("how", ["terminate", pytest.param("kill", marks=pytest.mark.integration)])
def test_a_signal_ends_the_caller_and_its_child(how, tmp_path):
    tests = Path(sys.modules[grid_laplacian.__module__].__file__).parent
    (tmp_path / "script.py").write_text(f"import sys; sys.path.append({str(tests)!r}){SCRIPT}")
    with psutil.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline() == b"ordering\n"
        while not (found := caller.children()) or sum(found[0].cpu_times()[:2]) < 0.3:
            assert caller.poll() is None
            time.sleep(0.01)
        found[0].terminate()  # Slurm signals every process of a job.
        getattr(caller, how)()
        assert caller.wait(60) == {"terminate": 42, "kill": -9}[how]
    time.sleep(0.1)
    assert not found[0].is_running() or found[0].status() == psutil.STATUS_ZOMBIE
