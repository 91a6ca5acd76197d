"""One Slurm node on loopback, with dask-jobqueue."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from distributed import Client
from faults import HERE, TIMEOUT, matrix, wait_until
from programs import need, running
from s3_server import free_ports

import outcore as oc
from helpers import ROOT
from outcore.scheduling.jobs.status import read_status
from outcore.storage.files.locate import locate

pytestmark = pytest.mark.integration
EXAMPLE = ROOT / "examples" / "slurm"
WORKER = {"cores": 1, "processes": 1, "memory": "1GiB", "interface": "lo", "walltime": "00:10:00"}


def call(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options).strip()


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    need("slurmctld", "slurmd", "munged", "sbatch", root=True)
    pytest.importorskip("dask_jobqueue")
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(os.urandom(64))
    controller, node = free_ports(2)
    (folder / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={controller}
        SlurmdPort={node}
        SlurmUser=root
        AuthInfo=socket={folder}/munge.sock,cred_expire=5
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        StateSaveLocation={folder}/state
        SlurmdSpoolDir={folder}/spool
        SlurmctldPidFile={folder}/controller.pid
        SlurmdPidFile={folder}/node.pid
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SchedulerParameters=batch_sched_delay=0,sched_interval=1
        SlurmdParameters=config_overrides
        ReturnToService=2
        NodeName={host} NodeAddr=127.0.0.1 CPUs=12 RealMemory=16000
        PartitionName=all Nodes={host} Default=YES State=UP
    """)
    files = {
        "key-file": "key",
        "socket": "munge.sock",
        "pid-file": "munge.pid",
        "seed-file": "seed",
    }
    munge = ["munged", "-Ff", *(f"--{flag}={folder / name}" for flag, name in files.items())]
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PYTHONPATH", str(HERE))
        patch.setenv("DASK_JOBQUEUE__SLURM", repr(WORKER))
        patch.chdir(folder)
        for command, is_ready in [
            (munge, (folder / "munge.sock").exists),
            (["slurmctld", "-D"], lambda: subprocess.run("sinfo").returncode == 0),
            (["slurmd", "-D"], lambda: "idle" in call("sinfo")),
        ]:
            stack.enter_context(running(command, folder / f"{command[0]}.log", is_ready))
        yield
        call("scancel", "--partition=all")
        wait_until(lambda: not call("squeue", "--noheader"))


@pytest.fixture
def cluster(slurm):
    from dask_jobqueue import SLURMCluster

    with SLURMCluster(scheduler_options={"dashboard_address": "127.0.0.1:0"}, **WORKER) as cluster:
        yield cluster


def submit(*command, flags=()):
    return call("sbatch", "--parsable", *flags, EXAMPLE / "driver.sbatch", sys.executable, *command)


def wait_for_the_end(job):
    wait_until(lambda: job not in call("squeue", "--noheader", "--format=%i").split())
    assert "JobState=COMPLETED" in call("scontrol", "show", "job", job), call(
        "cat", f"slurm-{job}.out"
    )


def test_the_manuals_example_starts_with_no_workers_and_adapts(slurm, tmp_path):
    np.save(tmp_path / "a.npy", values := matrix(2000))
    wait_for_the_end(submit(EXAMPLE / "factor.py", tmp_path / "a.npy", tmp_path / "l.zarr", 2))
    np.testing.assert_allclose(
        oc.open(tmp_path / "l.zarr").compute(), np.linalg.cholesky(values), atol=1e-10
    )
    report = json.loads((tmp_path / "l.zarr.json").read_text())
    assert (report["status"], report["workers"], report["memory_budget"]) == ("finished", 2, 2**30)
    wait_until(lambda: not call("squeue", "--noheader"))


def test_a_job_uses_later_workers_and_outlives_a_cancelled_one(cluster, gate, tmp_path):
    np.save(tmp_path / "a.npy", values := np.arange(2.0**23))
    cluster.scale(jobs=2)
    with Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2, TIMEOUT)
        gate.hold(after=0)
        tensor, report = gate.over(oc.open(tmp_path / "a.npy")), tmp_path / "run.json"
        run = oc.submit(tensor, tmp_path / "out.npy", client=client, report=report)
        gate.held(2)
        cluster.scale(jobs=8)
        wait_until(lambda: len(set(gate.callers)) == 8)
        call("scancel", call("squeue", "--noheader", "--format=%i").split()[0])
        wait_until(lambda: "1 worker lost" in run._repr_html_())
        gate.open()
        run.result(TIMEOUT)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), values)
    found = json.loads(report.read_text())
    assert (found["workers"], found["measured"]["lost_workers"]) == (2, 1)


HELD_EXAMPLE = """
import runpy, sys, dask, outcore as oc
from faults import Gate
gate, cholesky = Gate(sys.argv.pop(1)), oc.cholesky
oc.cholesky = lambda a: gate.over(cholesky(a))
dask.config.set({"outcore.max_tile": 16})
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.timeout(400)
def test_a_driver_at_its_time_limit_is_requeued_and_resumes(slurm, gate, tmp_path):
    np.save(tmp_path / "a.npy", matrix())
    out = tmp_path / "l.zarr"
    gate.hold(after=3)
    job = submit("-c", HELD_EXAMPLE, gate.folder, EXAMPLE / "factor.py", tmp_path / "a.npy", out, 1)
    gate.held()
    wait_until(lambda: read_status(locate(out), None)["status"] == "running")
    call("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    wait_until(lambda: read_status(locate(out), None)["status"] == "cancelled")
    gate.open()
    wait_until(lambda: "Restarts=1" in call("scontrol", "show", "job", job))
    call("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    wait_for_the_end(job)
    np.testing.assert_allclose(oc.open(out).compute(), np.linalg.cholesky(matrix()), atol=1e-12)
    assert json.loads((tmp_path / "l.zarr.json").read_text())["tiles"]["resumed"] >= 3


@pytest.mark.parametrize("flag", ["--mem=700M", "--mem-per-cpu=700M"])
def test_default_budgets_respect_the_allocation(slurm, flag, tmp_path):
    code = "import outcore as oc; p = oc.plan(oc.eye(30_000) + 1); print(p.memory, p.threads)"
    flags = "--wait", "--cpus-per-task=1", flag, f"--output={tmp_path}/out"
    call("sbatch", *flags, f"--wrap={sys.executable} -c '{code}'")
    memory, threads = map(int, (tmp_path / "out").read_text().split())
    assert (300 < memory / 2**20 < 700, threads) == (True, 1)
