"""Two hosts, each with its own name and its own FUSE mount of one SeaweedFS."""

import os
import subprocess
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse as sp
from dask_processes import DaskProcesses
from faults import matrix, pipeline, pipeline_value, script, wait_until, watched_save
from programs import need, running
from s3_server import ENVIRONMENT, s3_server

import outcore as oc
from helpers import dense
from outcore.scheduling.jobs.status import read_status
from outcore.storage.files.locate import locate

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def mounts(tmp_path_factory):
    """Give this host's mount, and the prefix of a command that runs on the other host."""
    need("weed", "unshare", "fusermount", root=True)
    folder, ports = tmp_path_factory.mktemp("disk"), {}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, ENVIRONMENT))
        stack.enter_context(s3_server(folder, ports=ports))
        filer = f"127.0.0.1:{ports['filer.port']}.{ports['filer.port.grpc']}"
        for name in ("here", "there"):
            (mount := folder / name).mkdir()
            flags = f"-dir={mount}", f"-cacheDir={mount}-cache", f"-localSocket={mount}.sock"
            command = ["weed", "mount", f"-filer={filer}", "-filer.path=/shared", *flags]
            stack.enter_context(running(command, folder / f"{name}.log", mount.is_mount))
            stack.callback(subprocess.run, ["fusermount", "-uz", mount])
        move = f'hostname there && mount --bind {folder}/there {folder}/here && exec "$@"'
        yield folder / "here", ("unshare", "--mount", "--uts", "sh", "-c", move, "sh")


@pytest.fixture(scope="module")
def hosts(mounts, tmp_path_factory):
    with DaskProcesses(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.start_worker()
        cluster.start_worker(prefix=mounts[1])
        cluster.wait_for_workers(2)
        yield cluster.client


@pytest.mark.parametrize("name", ["out.zarr", "out.npy"])
def test_no_write_is_lost(mounts, hosts, gate, name):
    np.save(source := mounts[0] / f"{name}.npy", values := matrix(203))
    tensor, out = pipeline(oc.open(source), gate), mounts[0] / name
    stored = oc.save(tensor, out, client=hosts, max_tile=48)
    assert len(set(gate.callers)) == 2
    expected = pipeline_value(values)
    np.testing.assert_allclose(stored.compute(), expected, atol=1e-8)
    # The other host reads the result at once, by a name that it has never seen.
    total = stored.sum().compute(client=hosts, scratch=mounts[0], max_tile=48)
    np.testing.assert_allclose(total, expected.sum())
    assert not os.path.exists(f"{out}.outcore-job")


def test_a_sparse_factor_and_its_solve(mounts, hosts):
    band = sp.diags_array([-1.0, 3, -1], offsets=[-30, 0, 30], shape=(900, 900))
    options = {"client": hosts, "max_tile": 64}
    factor = oc.save(oc.cho_factor(band), mounts[0] / "factor.zarr", **options)
    solution = factor.solve(np.ones(900)).compute(scratch=mounts[0], **options)
    np.testing.assert_allclose(band @ dense(solution), 1)


def test_a_driver_that_is_killed_resumes_on_the_other_host(mounts, gate):
    out = mounts[0] / "moved.zarr"
    gate.hold(after=3)
    call = f"oc.save(pipeline(oc.asarray(matrix()), Gate({gate.folder!r})), {str(out)!r}"
    with script(f"{call}, max_tile=16, threads=1)", prefix=mounts[1]):
        gate.held()
        wait_until(lambda: os.path.exists(f"{out}.outcore-job/outcore-status.json"))
        found = read_status(locate(out), None)
        assert (found["status"], found["host"]) == ("running", "there")
    gate.open()
    assert watched_save(pipeline(oc.asarray(matrix()), gate), out).tiles_resumed >= 3
    np.testing.assert_allclose(oc.open(out).compute(), pipeline_value(matrix()), atol=1e-9)
