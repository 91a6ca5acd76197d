"""Workers die, freeze, come and go; the job finishes right or stops saying how to resume."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from dask_processes import DaskProcesses, kill
from faults import (
    TIMEOUT,
    chunks,
    job_folder,
    matrix,
    pipeline,
    pipeline_value,
    wait_until,
    watched_save,
    writings,
)

import outcore as oc
from outcore.scheduling.running import preflight, threads, waiting


@pytest.fixture
def start(source, gate, out):
    """Starts the pipeline, and returns once every worker is held at the gate."""

    def start(client, **options):
        gate.hold(after=4)
        run = oc.submit(pipeline(oc.open(source), gate), out, client=client, max_tile=16, **options)
        wait_until(lambda: run.done() or len(gate.callers) >= 4 + len(client.nthreads()))
        assert not run.done(), run.result()
        return run

    return start


@pytest.fixture
def hurry(monkeypatch):
    """Once called, the driver's clock runs fast. A short patience would fail on a busy machine."""

    def hurry():
        began = time.monotonic()
        clock = SimpleNamespace(monotonic=lambda: began + 300 * (time.monotonic() - began))
        monkeypatch.setattr(waiting, "time", clock)

    return hurry


def assert_right(result):
    np.testing.assert_allclose(result.compute(), pipeline_value(matrix()), atol=1e-9)


def assert_resumes(source, gate, out):
    gate.open()
    assert watched_save(pipeline(oc.open(source), gate), out).tiles_resumed >= 4
    assert_right(oc.open(out))


def test_a_killed_workers_tasks_are_replayed_after_their_scratch_was_freed(
    processes, start, gate, out
):
    # Of two workers, one may be held at the gate before it has fetched what freeing waits for.
    run = start(processes.with_workers(1))
    (factor,) = job_folder(out).glob("tiles-*/*cholesky")
    wait_until(lambda: not (factor / "c").exists())
    processes.with_workers(2)
    (results,) = job_folder(out).glob("tiles-*/*map_blocks")
    committed = writings(results)
    for pid in gate.held(2):  # all results die with them, so Dask replays every task
        kill(processes.worker(pid))
    processes.with_workers(1)
    gate.held(3)
    assert not chunks(factor)
    gate.open()
    assert_right(run.result(TIMEOUT))
    assert len(committed) == 4
    assert committed <= writings(out)
    assert len(gate.callers) == 9 + 2


def test_workers_join_and_leave(processes, start, gate):
    client = processes.with_workers(1)
    run = start(client)
    (first,), (address,) = gate.held(), client.nthreads()
    second = processes.start_worker()
    processes.wait_for_workers(2)
    client.retire_workers([address])
    gate.open()
    assert_right(run.result(TIMEOUT))
    assert second.pid in gate.callers
    kill(processes.worker(first))


def test_a_job_with_no_workers_left_stops_and_resumes(processes, start, hurry, source, gate, out):
    run = start(processes.with_workers(1))
    client = processes.with_workers(0)
    hurry()
    with pytest.raises(oc.JobStoppedError, match=r"no worker has run a task.*again to resume"):
        run.result(TIMEOUT)
    with pytest.raises(oc.ClusterError, match="has had no worker"):
        oc.save(pipeline(oc.open(source), gate), out, client=client, patience=0.2)
    assert_resumes(source, gate, out)


def test_the_same_tasks_can_run_twice_at_once(source, gate, out, monkeypatch):
    def twice(*arguments, once=threads.make_tiles):
        return max(pool.map(lambda _: once(*arguments), range(2)))

    monkeypatch.setattr(threads, "make_tiles", twice)
    with ThreadPoolExecutor(2) as pool:
        gate.hold(after=0)
        run = oc.submit(pipeline(oc.open(source), gate), out, max_tile=16, threads=1)
        gate.held(2)
        gate.open()
        assert_right(run.result(TIMEOUT))
    assert not list(out.rglob("*.partial"))


def test_a_frozen_worker_is_waited_for_until_dask_drops_it(processes, start, gate, out):
    client = processes.with_workers(2)
    run = start(client)
    frozen = processes.worker(gate.held()[0])
    (address,) = (at for at, pid in client.run(os.getpid).items() if pid == frozen.pid)
    frozen.send_signal(signal.SIGSTOP)
    gate.open()
    wait_until(lambda: len(gate.callers) > 6)
    assert not run.done()

    async def drop(dask_scheduler):  # as it does after worker-ttl
        await dask_scheduler.remove_worker(address, stimulus_id="test")

    client.run_on_scheduler(drop)
    result = run.result(TIMEOUT)
    frozen.send_signal(signal.SIGCONT)  # its task goes on, and finds the job gone
    frozen.wait(TIMEOUT)
    assert_right(result)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.integration
def test_a_frozen_worker_that_dask_never_drops_is_named(
    processes, start, source, gate, out, monkeypatch
):
    client = processes.with_workers(1)
    (address,) = client.nthreads()
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "worker_ttl", None))
    oc.cholesky(matrix()).compute(client=client)  # a worker is silent while it loads libraries
    run = start(client, patience=waiting._SILENT_SECONDS + 1)
    frozen = processes.worker(gate.held()[0])
    frozen.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(oc.JobStoppedError, match=rf"{address} has been silent.*to resume"):
            run.result(TIMEOUT)
        monkeypatch.setattr(preflight, "_ANSWER_SECONDS", 2)
        with pytest.raises(oc.ClusterError, match=f"{address} did not answer"):
            oc.eye(3).compute(client=client)
    finally:
        kill(frozen)
    assert_resumes(source, gate, out)


def test_a_task_that_kills_its_workers_stops_the_job(processes, out):
    def die(block):
        os._exit(1)

    die.__dask_tokenize__ = lambda: 0
    client = processes.with_workers(1)
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "allowed_failures", 0))
    try:
        with pytest.raises(oc.JobStoppedError, match=r"workers died.*again to resume"):
            oc.save(oc.map_blocks(die, [1.0], dtype=float), out, client=client)
    finally:
        client.run_on_scheduler(
            lambda dask_scheduler: setattr(dask_scheduler, "allowed_failures", 3)
        )


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.integration
def test_a_lost_scheduler_stops_the_job(number, start, hurry, source, gate, out, tmp_path_factory):
    with DaskProcesses(tmp_path_factory.mktemp("dask")) as own:
        run = start(own.with_workers(1))
        own.scheduler.send_signal(number)
        if number == signal.SIGSTOP:
            hurry()
        with pytest.raises(oc.JobStoppedError, match=r"scheduler.*again to resume"):
            run.result(TIMEOUT)
        kill(own.scheduler)
    assert_resumes(source, gate, out)
