import numpy as np
import pytest
from dask_processes import DaskProcesses
from faults import matrix

from outcore.scheduling.running import threads


@pytest.fixture(autouse=True)
def scheduled(monkeypatch):
    """These jobs are tiny, but must be scheduled as large ones are."""
    monkeypatch.setattr(threads, "_THREADS_FROM_SECONDS", -1)


@pytest.fixture
def source(tmp_path_factory):
    """A .npy file that holds `matrix()`."""
    path = tmp_path_factory.mktemp("input") / "a.npy"
    np.save(path, matrix())
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """A scheduler whose workers a test may kill."""
    with DaskProcesses(tmp_path_factory.mktemp("dask")) as cluster:
        yield cluster
