"""Workers that were started on their own, and differ from the driver and from each other."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from dask_processes import kill
from faults import interrupted_save, job_folder, matrix, watched_save, writings

import outcore as oc


def test_workers_with_other_folders_several_threads_and_unequal_limits(
    processes, tmp_path, monkeypatch
):
    processes.start_worker(threads=3, memory="600MiB")
    processes.start_worker(threads=1, memory="2GiB")
    processes.wait_for_workers(2)
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", matrix(600))
    factor = oc.cholesky(oc.open("a.npy"))
    run = watched_save(factor @ factor.T, "b.zarr", client=processes.client, scratch="scratch")
    np.testing.assert_allclose(oc.open("b.zarr").compute(), matrix(600), atol=1e-8)
    assert (run.plan.workers, run.plan.memory) == (2, 600 * 2**20)
    assert 0 < run.peak_memory <= run.plan.memory
    assert sorted(os.listdir()) == ["a.npy", "b.zarr", "scratch"]


def test_a_worker_with_no_nanny_runs_blas_on_one_thread(processes):
    """With more, a resumed job would round differently."""

    def blas_threads(block):
        import threadpoolctl

        libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        return block * max((each["num_threads"] for each in libraries), default=1)

    client = processes.with_workers(0)
    processes.start_worker(env={"OPENBLAS_NUM_THREADS": "2"})
    processes.wait_for_workers(1)
    assert oc.map_blocks(blas_threads, [1], dtype=int).compute(client=client) == 1


def test_a_worker_with_another_outcore_is_named(processes, out):
    client = processes.with_workers(2)
    address = min(client.nthreads())

    def claim_to_be(version):
        import outcore.base.version

        outcore.base.version.__version__ = version

    client.run(claim_to_be, "0.0.1", workers=[address])
    try:
        with pytest.raises(oc.ClusterError, match=rf"{address} has outcore 0\.0\.1\. Install"):
            oc.save(matrix(), out, client=client)
    finally:
        client.run(claim_to_be, oc.__version__, workers=[address])
    assert not list(out.parent.iterdir())


def test_a_worker_without_outcore_is_named(processes, tmp_path):
    client = processes.with_workers(2)
    (tmp_path / "outcore.py").write_text("raise ImportError")
    worker = processes.start_worker(env={"PYTHONPATH": str(tmp_path)})
    processes.wait_for_workers(3)
    try:
        with pytest.raises(oc.ClusterError, match="has no outcore"):
            oc.eye(3).compute(client=client)
    finally:
        kill(worker)


def test_a_worker_that_cannot_see_a_path_is_explained_and_costs_no_tiles(
    processes, gate, source, tmp_path
):
    (private := tmp_path / "private").mkdir()
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', private]
    if (
        not shutil.which("unshare")
        or subprocess.run([*hide, "true"], capture_output=True).returncode
    ):
        pytest.skip("mount namespaces are not allowed here")
    client = processes.with_workers(0)
    processes.start_worker(prefix=hide)
    processes.wait_for_workers(1)
    np.save(private / "a.npy", matrix())
    with pytest.raises(oc.ClusterError, match=r"cannot see .*a\.npy; put the input on a shared"):
        oc.save(oc.open(private / "a.npy") + 1, tmp_path / "a.zarr", client=client)
    with pytest.raises(oc.ClusterError, match=r"cannot see .*private.*scratch="):
        oc.save(oc.cholesky(matrix()) + 1, tmp_path / "a.zarr", client=client, scratch=private)

    tensor, out = gate.over(oc.open(source)), private / "out.zarr"
    interrupted_save(tensor, gate, out)
    committed = writings(job_folder(out))
    with pytest.raises(oc.ClusterError, match=r"cannot see .*out\.zarr"):
        oc.save(tensor, out, client=client)
    assert writings(job_folder(out)) == committed != set()
