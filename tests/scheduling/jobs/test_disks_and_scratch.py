"""Full disks, I/O errors, and the life of scratch."""

import errno
import gc
import itertools
import shutil
import subprocess

import numpy as np
import pytest
from faults import (
    TIMEOUT,
    chunks,
    interrupted_save,
    job_folder,
    matrix,
    output_of,
    pipeline,
    pipeline_value,
    script,
    watched_save,
)

import outcore as oc
from outcore.base import retrying
from outcore.scheduling.jobs.upkeep import clean
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.locate import locate


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def gated_sum(gate):
    return lambda x, y: gate(x[:, None] + y)


@pytest.mark.parametrize("name", ["out.zarr", "out.npy"])
def test_a_disk_that_fills_stops_the_job_which_then_resumes(name, small_disk, gate):
    tensor, out = oc.pairwise(gated_sum(gate), np.arange(256.0), dtype=float), small_disk / name
    gate.hold(after=3)
    run = oc.submit(tensor, out, max_tile=64, threads=1)
    gate.held()
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free))
    gate.open()
    with pytest.raises(oc.JobStoppedError, match=rf"disk is full.*{name}.*again to resume"):
        run.result(TIMEOUT)
    (small_disk / "filler").unlink()
    assert watched_save(tensor, out).tiles_resumed >= 3
    np.testing.assert_array_equal(oc.open(out).compute(), np.indices((256, 256)).sum(0))


def test_a_plan_that_the_disk_cannot_hold_is_refused_before_any_work(gate, out):
    side = int((shutil.disk_usage(out.parent).free / 4) ** 0.5)
    with pytest.raises(oc.BudgetError, match=r"on the disk that holds.*free"):
        oc.save(gate.over(oc.eye(side) + 1), out)
    assert not gate.callers
    assert not list(out.parent.iterdir())


def test_a_limit_on_file_size_stops_the_job_and_names_the_file(out):
    code = f"""
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
try: oc.save(matrix(), {str(out)!r})
except oc.JobStoppedError as error: print(error)
"""
    message = output_of(code)
    assert "File too large" in message
    assert "out.zarr.outcore-job" in message
    assert not list(out.parent.iterdir())


def fail_tiles(monkeypatch, method, pattern):
    """Make the calls of a method on tile files fail where the repeating `pattern` is true."""
    real, failing = getattr(LocalLocation, method), itertools.cycle(pattern)

    def flaky(self, *arguments):
        if "/c/" in f"{self.path}/{arguments[0] if arguments else ''}" and next(failing):
            raise OSError(errno.EIO, "Input/output error", self.path)
        return real(self, *arguments)

    monkeypatch.setattr(LocalLocation, method, flaky)
    monkeypatch.setattr(retrying, "PAUSES", (0,) * len(retrying.PAUSES))


@pytest.mark.parametrize("method", ["put", "ranges", "exists"])
def test_passing_errors_are_retried(method, source, gate, out, monkeypatch):
    with monkeypatch.context() as patch:
        fail_tiles(patch, method, [True] + [False] * 24)
        oc.save(pipeline(oc.open(source), gate), out, max_tile=16, threads=1)
    np.testing.assert_allclose(oc.open(out).compute(), pipeline_value(matrix()), atol=1e-9)


def test_lasting_errors_stop_the_job_which_then_resumes(source, out, monkeypatch):
    with monkeypatch.context() as patch:
        fail_tiles(patch, "put", [False] * 2 + [True] * 100)
        with pytest.raises(oc.JobStoppedError, match=r"Input/output error.*again to resume"):
            oc.save(oc.cholesky(oc.open(source)), out, max_tile=16, threads=1)
    assert watched_save(oc.cholesky(oc.open(source)), out).tiles_resumed == 2


@pytest.mark.parametrize("apart", [False, True], ids=["beside the output", "scratch option"])
def test_scratch_is_freed_during_a_run_and_gone_after_it(apart, source, gate, out, scratch):
    gate.hold(after=0)
    options = {"scratch": scratch} if apart else {}
    run = oc.submit(pipeline(oc.open(source), gate), out, max_tile=16, threads=1, **options)
    gate.held()
    (factor,) = (scratch if apart else out.parent).glob("*/tiles-*/*cholesky")
    assert [path.name for path in factor.iterdir()] == ["retired"]
    gate.open()
    run.result(TIMEOUT)
    assert [*scratch.iterdir(), *out.parent.iterdir()] == [out]


def test_a_job_finds_its_scratch_again_without_the_option(source, gate, out, scratch):
    tensor = oc.cholesky(gate.over(oc.open(source)))
    interrupted_save(tensor, gate, out, scratch=scratch)
    committed = len(chunks(scratch))
    assert watched_save(tensor, out).tiles_resumed >= committed == 3
    assert not list(scratch.iterdir())


def outcomes(path, dry_run=False):
    return [each.outcome for each in clean(locate(path), None, dry_run)]


def test_clean_removes_a_failed_job_and_its_scratch(source, gate, out, scratch):
    interrupted_save(oc.cholesky(gate.over(oc.open(source))), gate, out, scratch=scratch)
    (leftover,) = clean(locate(out), None, True)
    assert leftover.outcome == "would be removed"
    assert leftover.size > sum(path.stat().st_size for path in chunks(scratch)) > 0
    assert outcomes(out) == ["removed"]
    assert [*scratch.iterdir(), *out.parent.iterdir()] == []


def test_clean_finds_the_scratch_of_a_killed_process_but_spares_a_live_one(gate, scratch):
    gate.hold(after=2)
    tensor = f"Gate({gate.folder!r}).over(oc.asarray(matrix()))"
    with script(f"{tensor}.persist(max_tile=16, scratch={str(scratch)!r})"):
        gate.held()
        assert outcomes(scratch) == ["in use"]
    assert outcomes(scratch) == ["removed"]
    assert not list(scratch.iterdir())


def test_clean_spares_a_running_job_and_a_persisted_tensor(source, gate, out):
    kept = (oc.open(source) + 1).persist(scratch=out.parent)
    gate.hold(after=2)
    run = oc.submit(gate.over(kept), out, max_tile=16)
    gate.held()
    assert outcomes(out.parent) == ["in use", "in use"]
    gate.open()
    np.testing.assert_array_equal(run.result(TIMEOUT).compute(), matrix() + 1)
    del run, kept
    gc.collect()
    assert list(out.parent.iterdir()) == [out]


def test_clean_touches_only_what_outcore_made(gate, out, scratch):
    oc.save(matrix(), out)
    for name in ("notes.outcore-job", "outcore-scratch-mine", "other"):
        (out.parent / name).mkdir()
        (out.parent / name / "thesis.tex").write_text("years")
    (out.parent / "file.outcore-job").write_text("mine")
    interrupted_save(gate.over(oc.asarray(matrix())), gate, scratch / "a.zarr")
    (out.parent / "link.outcore-job").symlink_to(job_folder(scratch / "a.zarr"))
    before = sorted([*out.parent.rglob("*"), *scratch.rglob("*")])
    for path in (out, out.parent, out.parent / "notes", out.parent / "nothing"):
        assert outcomes(path) == []
    assert sorted([*out.parent.rglob("*"), *scratch.rglob("*")]) == before


def test_a_newer_outcores_job_is_left_alone(out):
    job_folder(out).mkdir()
    (job_folder(out) / "outcore-job.json").write_text('{"format": 2}')
    for _ in range(2):  # the first refusal must not keep the lock
        with pytest.raises(oc.OutcoreError, match="newer outcore"):
            oc.save(matrix(), out, overwrite=True)
    assert outcomes(out) == ["left for a newer outcore"]
