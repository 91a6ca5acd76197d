import gc
import os
import runpy
import shutil
import sys
from types import SimpleNamespace

import dask
import numpy as np
import pytest
from distributed import Client
from faults import Gate

import outcore as oc
from helpers import DATA, ROOT, figures, local_cluster
from outcore.scheduling import analyses
from outcore.scheduling.running import task, threads
from strict_runs import check_reads

collect_ignore = ["api/quantized/transformers_side.py"]  # It needs PyTorch.


def pytest_collection_finish():
    # Every full garbage collection would otherwise walk all the modules and collected tests.
    gc.freeze()


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory):
    """Each test has a scratch folder of its own."""
    folder = tmp_path_factory.mktemp("scratch")
    with dask.config.set({"temporary-directory": str(folder), "outcore.progress": False}):
        yield folder
    analyses.cache.clear()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def checked_reads():
    """In every test, a task on threads may read only the tiles that it waits for."""
    with check_reads():
        yield


@pytest.fixture(scope="module")
def client():
    """Two worker processes. It is not the default client: pass it as `client=`.

    It ends with its module: tracemalloc would count the scheduler's buffers against later tests.
    """
    if sys.platform == "win32" and "WINEPREFIX" in os.environ:
        pytest.skip("Dask's worker processes do not start under Wine")
    with (
        local_cluster(2, memory_limit="1GiB") as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium")) is None:
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def gate(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("gate"))
    yield gate
    gate.open()


@pytest.fixture
def data():
    if not DATA.is_dir():
        pytest.skip("the public data files are not beside the checkout")
    return DATA


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs a script of examples/ as a program, and gives the figures that it printed."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return figures(capsys.readouterr().out)

    return run


@pytest.fixture
def on_task(monkeypatch):
    """Puts `wrapper(run, stage, coords)` around each task."""

    def install(wrapper):
        def make_tiles(stage, coords, *rest):
            return wrapper(lambda: task.make_tiles(stage, coords, *rest), stage, coords)

        monkeypatch.setattr(threads, "make_tiles", make_tiles)

    return install


@pytest.fixture
def tasks(on_task):
    """Counts the tasks that are `made`, and stops a job once that reaches the `limit`."""
    state = SimpleNamespace(made=0, limit=None)

    def count(run, stage, coords):
        if state.made == state.limit:
            raise oc.JobStoppedError("stopped")
        state.made += 1
        return run()

    on_task(count)
    return state
