"""The memory that the system sees, on data several times the budget."""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client

import outcore as oc
from cases import CASES, stored
from helpers import keep_quick, local_cluster

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")

SIZES = {
    **dict.fromkeys(["cholesky", "sparse_matmul", "solve", "segment_prod", "cumprod"], 3500),
    **dict.fromkeys(["quantized_mul", "sparse_dense", "cholesky_banded", "standardize"], 4000),
    **dict.fromkeys(["grad_logdet", "sparse_gram"], 2500),
}


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def growth_while_saving(name, inputs, folder, memory):
    case = CASES[name]
    small = stored(case.inputs(np.random.default_rng(0), 200), folder)
    oc.save(case.op(*small), folder / "warm", max_tile=150, progress=False)  # loads the libraries
    reset_peak()
    before = resident("VmRSS")
    oc.save(case.op(*inputs), folder / "out", memory=memory, progress=False)
    return resident("VmHWM") - before


def growth_while_importing(folder):
    oc.save(oc.open(folder / "small.npz"), folder / "warm", max_tile=2, progress=False)
    reset_peak()
    before = resident("VmRSS")
    oc.save(oc.open(folder / "a.npz"), folder / "out", memory="16MiB", threads=2, progress=False)
    return resident("VmHWM") - before


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_what_the_allocator_keeps_for_each_thread_fits_a_small_budget(format, tmp_path):
    matrix = sp.random_array((400_000, 20_000), density=5e-4, format=format, rng=0)
    sp.save_npz(tmp_path / "a.npz", matrix, compressed=False)
    sp.save_npz(tmp_path / "small.npz", matrix[:5, :5])
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        assert fresh.submit(growth_while_importing, tmp_path).result() <= 16 * 2**20


@pytest.fixture(scope="module")
def tight_client():
    with (
        local_cluster(2, memory_limit="512MiB") as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize("name", keep_quick(SIZES, ["cholesky", "segment_prod", "sparse_dense"]))
def test_the_peak_stays_within_the_budget(name, tmp_path, tight_client):
    case, (first, second) = CASES[name], (tmp_path / "first", tmp_path / "second")
    first.mkdir(), second.mkdir()
    inputs = stored(case.inputs(np.random.default_rng(0), SIZES[name]), first, memory="48MiB")
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        growth = fresh.submit(growth_while_saving, name, inputs, second, "64MiB").result()
    assert growth <= 64 * 2**20

    def peak():
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))

    before = tight_client.run(peak)
    oc.save(case.op(*inputs), first / "out", client=tight_client)
    after = tight_client.run(peak)
    assert after.keys() == before.keys()  # no worker was restarted
    assert max(after.values()) <= 0.8 * 512 * 2**20  # Dask pauses a worker above this
