"""Workers that join while a job runs."""

import shutil

import numpy as np
import pytest
from dask_processes import DaskProcesses
from faults import TIMEOUT, wait_until

import outcore as oc
from helpers import ROOT

pytestmark = pytest.mark.integration


@pytest.fixture
def cluster(tmp_path_factory):
    with DaskProcesses(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.start_worker(memory="2GiB")
        cluster.wait_for_workers(1)
        yield cluster


@pytest.mark.parametrize(
    "size", [{"memory": "220MiB"}, {"memory": "2GiB", "env": {"SLURM_MEM_PER_NODE": "220"}}]
)
def test_a_smaller_worker_gets_no_task_that_would_kill_it(size, cluster, gate, tmp_path):
    tensor = gate.over(np.broadcast_to(oc.asarray(np.ones(2**10)), (2**15, 2**10)))
    gate.hold(after=0)
    run = oc.submit(tensor, tmp_path / "a.zarr", client=cluster.client)
    (first,) = gate.held()
    small = cluster.start_worker(**size)
    cluster.wait_for_workers(2)
    # The only large worker goes, and the tasks must then wait for the next large one.
    cluster.worker(first).kill()
    wait_until(lambda: "1 worker lost" in run._repr_html_())
    gate.open()
    cluster.start_worker(memory="1GiB")
    assert run.result(TIMEOUT).sum().item() == 2**25
    assert small.poll() is None
    assert small.pid not in gate.callers


def test_workers_in_one_batch_job_share_its_grant(tmp_path):
    with DaskProcesses(tmp_path) as cluster:
        for memory in ("2GiB", "0"):
            cluster.start_worker(memory=memory, env={"SLURM_MEM_PER_NODE": "1000"})
        cluster.wait_for_workers(2)
        assert oc.plan(oc.eye(3) + 1, client=cluster.client).memory == 500 * 2**20


def test_a_smaller_worker_gets_the_tasks_that_fit(cluster, gate, tmp_path):
    gate.hold(after=0)
    options = {"client": cluster.client, "max_tile": 1}
    run = oc.submit(gate.over(oc.asarray(np.arange(20.0))), tmp_path / "a.zarr", **options)
    gate.held()
    small = cluster.start_worker(memory="512MiB")
    wait_until(lambda: small.pid in gate.callers)
    gate.open()
    assert run.result(TIMEOUT).sum().item() == 190


def test_a_worker_with_another_version_is_named_and_makes_no_tile(cluster, gate, tmp_path):
    shutil.copytree(ROOT / "outcore", tmp_path / "other" / "outcore")
    (tmp_path / "other/outcore/base/version.py").write_text('__version__ = "9.9"')
    tensor = gate.over(oc.asarray(np.arange(20.0)))
    gate.hold(after=0)
    run = oc.submit(tensor, tmp_path / "a.zarr", client=cluster.client, max_tile=1)
    gate.held()
    paths = f"{tmp_path}/other:{ROOT}/tests/scheduling/jobs"
    other = cluster.start_worker(env={"PYTHONPATH": paths})
    with pytest.raises(oc.ClusterError, match=r"worker tcp.* has outcore 9\.9"):
        run.result(TIMEOUT)
    assert other.pid not in gate.callers
