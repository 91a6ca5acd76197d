"""Scratch is private and does not outlast its process, and outputs keep their modes."""

import errno
import os
import stat
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from faults import TIMEOUT, interrupted_save, job_folder, matrix, output_of, script

import outcore as oc
from outcore.scheduling import workspace
from outcore.scheduling.jobs.upkeep import clean
from outcore.storage.files import local
from outcore.storage.files.locate import locate

fcntl = pytest.importorskip("fcntl")


@pytest.fixture(autouse=True)
def _with_the_usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def without_locks(monkeypatch):
    def flock(file, operation):
        raise OSError(errno.ENOSYS, "there are no locks")

    monkeypatch.setattr(fcntl, "flock", flock)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def outcomes(path):
    return [each.outcome.partition(",")[0] for each in clean(locate(path), None, False)]


def test_scratch_and_a_jobs_folder_are_private_but_a_new_output_is_not(gate, scratch, tmp_path):
    (tmp_path / "pay.csv").write_text("pay\n1\n2\n")
    kept = oc.open("pay.csv", "pay"), oc.eye(2).persist()
    tensor = oc.cholesky(gate.over(oc.asarray(matrix())))
    interrupted_save(tensor, gate, "a.zarr", scratch=scratch)
    assert list(map(mode_of, [job_folder("a.zarr"), *scratch.iterdir()])) == [0o700] * (
        2 + len(kept)
    )
    oc.save(tensor, "a.zarr")
    assert (mode_of("a.zarr"), mode_of("a.zarr/c/0/0")) == (0o755, 0o644)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o700), (0o002, 0o770)])
def test_a_group_shares_scratch_only_if_both_folder_and_umask_say_so(umask, mode, scratch):
    scratch.chmod(0o2775)
    os.umask(umask)
    kept = oc.eye(2).persist()
    assert [mode_of(each) & 0o777 for each in scratch.iterdir()] == [mode]
    assert kept.sum().item() == 2


def test_the_next_run_removes_only_a_dead_processs_scratch(gate, scratch, monkeypatch):
    interrupted_save(oc.cholesky(gate.over(oc.asarray(matrix()))), gate, "a.zarr", scratch=scratch)
    (jobs,) = scratch.iterdir()
    code = f"kept = oc.eye(2).persist(scratch={str(scratch)!r}); print(flush=True); time.sleep(999)"
    with script(code) as process:
        process.stdout.readline()
        oc.eye(2).persist()
        assert len(list(scratch.iterdir())) == 2
    with monkeypatch.context() as patch:
        patch.setattr(workspace, "name_process_table", lambda: "0" * 8)  # This is another host.
        oc.eye(2).persist()
    assert len(list(scratch.iterdir())) == 2
    monkeypatch.setattr(workspace, "_swept_roots", set())  # This is a new process.
    oc.eye(2).compute()
    assert list(scratch.iterdir()) == [jobs]


def test_a_pools_worker_removes_its_scratch_when_it_ends(scratch, tmp_path):
    (tmp_path / "pay.csv").write_text("pay\n1\n2\n")
    code = """
import concurrent.futures, multiprocessing
def add(_): return oc.open("pay.csv", "pay").shape
with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
    print(pool.submit(add, 0).result(), len(os.listdir(os.environ["TMPDIR"])))
"""
    assert output_of(code, env={"TMPDIR": str(scratch)}).strip() == "(2,) 1"
    assert not list(scratch.iterdir())


def test_without_locks_clean_spares_all_that_is_in_use(without_locks, gate, scratch):
    kept = oc.asarray(matrix()).persist()
    gate.hold(after=2)
    run = oc.submit(oc.cholesky(gate.over(kept)), "a.zarr", max_tile=16, scratch=scratch)
    gate.held()
    assert outcomes(".") + outcomes(scratch) == ["in use"] * 3
    gate.open()
    np.testing.assert_allclose(run.result(TIMEOUT).compute(), np.linalg.cholesky(matrix()))


def test_another_hosts_scratch_is_cleaned_only_by_name(without_locks, scratch, monkeypatch):
    kept = oc.eye(2).persist()
    monkeypatch.setattr(workspace, "name_process_table", lambda: "0" * 8)
    assert outcomes(scratch) == ["left"]
    assert kept.sum().item() == 2
    assert outcomes(*scratch.iterdir()) == ["removed"]


@pytest.mark.parametrize("name", ["run.json", "run.html"])
def test_a_refused_second_save_leaves_the_first_ones_report(name, gate, tmp_path):
    tensor = gate.over(oc.asarray(matrix()))
    gate.hold(after=0)
    run = oc.submit(tensor, "a.zarr", report=name)
    gate.held()
    before = (tmp_path / name).read_text()
    for report in (name, "second.json"):
        with pytest.raises(oc.OutputExistsError, match="another running job"):
            oc.save(tensor, "a.zarr", report=report)
    assert (tmp_path / name).read_text() == before
    assert "another running job" in (tmp_path / "second.json").read_text()
    gate.open()
    run.result(TIMEOUT)


def test_without_locks_a_job_that_is_publishing_is_not_taken_over(without_locks, monkeypatch):
    publish = local.LocalLocation.publish

    def publish_after_another_save(*arguments):
        with pytest.raises(oc.OutputExistsError, match="moving its result"):
            oc.save(-matrix(), "a.zarr", overwrite=True)
        publish(*arguments)

    monkeypatch.setattr(local.LocalLocation, "publish", publish_after_another_save)
    np.testing.assert_array_equal(oc.save(matrix(), "a.zarr").compute(), matrix())


def test_a_job_that_could_not_record_its_failure_is_not_waited_for(monkeypatch):
    def fail(*arguments):
        patch.setattr(local.LocalLocation, "put", fail)
        raise OSError(errno.EIO, "the storage is down")

    with monkeypatch.context() as patch, pytest.raises(oc.JobStoppedError):  # noqa: PT012
        patch.setattr(local.LocalLocation, "publish", fail)
        oc.save(matrix(), "a.zarr")
    np.testing.assert_array_equal(oc.save(matrix(), "a.zarr").compute(), matrix())


@pytest.mark.parametrize("name", ["a.npy", "a.mtx", "a.npz"])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_mode(name, mode):
    convert = sp.csr_array if name == "a.npz" else np.asarray
    oc.save(convert(np.eye(2)), name)
    os.chmod(name, mode)
    oc.save(convert(2 * np.eye(2)), name, overwrite=True)
    assert mode_of(name) == mode


def test_a_repaired_tile_and_a_report_keep_their_modes():
    oc.save(np.ones(2), "a.zarr", report="run.json")
    subprocess.run(["chmod", "-R", "go-r", "a.zarr", "run.json"], check=True)
    os.remove("a.zarr/c/0")
    oc.save(np.ones(2), "a.zarr", report="run.json")
    assert mode_of("a.zarr/c/0") == mode_of("run.json") == 0o600


@pytest.mark.parametrize("change", ["go=", "g+w"])
def test_a_store_and_its_group_keep_their_modes(change, tmp_path):
    def list_modes():
        return {each: mode_of(each) for each in (tmp_path / "g.zarr").rglob("*")}

    oc.save(np.ones(2), "g.zarr", key="a", dims=["i"])
    subprocess.run(["chmod", "-R", change, "g.zarr"], check=True)
    before = list_modes(), mode_of("g.zarr")
    oc.save(np.zeros(2), "g.zarr", key="a", dims=["i"], overwrite=True)
    oc.save(np.ones(2), "g.zarr/a", dims=["i"], overwrite=True)
    assert (list_modes(), mode_of("g.zarr")) == before
    assert zarr.open_consolidated("g.zarr", mode="r")["a"][0] == 1


@pytest.mark.skipif(
    sys.platform != "linux" or os.getuid() != 0, reason="only root gives files away"
)
def test_a_file_keeps_its_owner_and_no_other_group_gains_access(monkeypatch):
    def refuse(*arguments):
        raise PermissionError(errno.EPERM, "not a member")

    oc.save(np.ones(2), "a.npy")
    os.chown("a.npy", 1234, 5678)
    os.chmod("a.npy", 0o640)
    oc.save(np.zeros(2), "a.npy", overwrite=True)
    assert (os.stat("a.npy")[4:6], mode_of("a.npy")) == ((1234, 5678), 0o640)
    monkeypatch.setattr(os, "chown", refuse)
    oc.save(np.ones(2), "a.npy", overwrite=True)
    assert mode_of("a.npy") == 0o600


def test_only_a_result_that_replaces_another_is_flushed_and_that_first(monkeypatch, tmp_path):
    events, fsync, publish = [], os.fsync, local.LocalLocation.publish
    monkeypatch.setattr(
        os, "fsync", lambda file: (events.append(os.fstat(file).st_ino), fsync(file))
    )
    monkeypatch.setattr(
        local.LocalLocation, "publish", lambda *given: (events.append("moved"), publish(*given))
    )

    def list_inodes():
        return {each.stat().st_ino for each in (tmp_path / "a.zarr", *tmp_path.glob("a.zarr/**/*"))}

    stored = oc.save(matrix(), "a.zarr", max_tile=16)
    assert len(events) == 2  # Only the manifest was flushed.
    events.clear()
    oc.save(stored + 1, "a.zarr", overwrite=True, max_tile=16)
    moved = events.index("moved")
    assert list_inodes() <= set(events[:moved])
    assert tmp_path.stat().st_ino in events[moved:]
