"""The runs of one plan share its pickled stages and its checks, but never its tiles."""

import collections
import sys

import numpy as np
import pytest
from distributed import Client

import outcore as oc
from helpers import local_cluster
from outcore.scheduling.planning.lower import GraphPlanner
from outcore.scheduling.run import PlannedRun
from outcore.scheduling.running import dask_graph, preflight
from outcore.storage.files.local import LocalLocation
from outcore.storage.formats.flat import FlatFile


@pytest.fixture
def count(monkeypatch):
    """Gives a function that starts to count the calls of `owner.name`, and returns the counts."""
    counts = collections.Counter()

    def start(owner, name):
        def counted(*arguments, real=getattr(owner, name), **options):  # noqa: B008
            counts[name] += 1
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)
        return counts

    return start


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_repeated_call_on_workers_only_sends_its_arguments(size, client, count, tmp_path):
    stored = oc.save(np.arange(float(size)), tmp_path / "a.npy")
    fit = oc.compile(lambda x, y: (stored * x).sum() + y, np.ones(size), 0.0, client=client)
    assert fit(np.zeros(size), 1.0) == 1
    for owner, name in [
        *[(GraphPlanner, "lower"), (dask_graph, "pickle_stage"), (preflight, "_ask_workers")],
        *[(LocalLocation, "put"), (LocalLocation, "lock")],
    ]:
        counts = count(owner, name)
    for value in (2.0, 3.0):
        assert fit(np.full(size, value), -value) == value * (size * (size - 1) // 2 - 1)
    assert not counts


@pytest.mark.parametrize("on_workers", [False, True])
def test_each_call_has_stores_of_its_own(on_workers, client, count, monkeypatch, tmp_path):
    stores, set_up = [], PlannedRun.set_up

    def note_stores(run, places, *rest):
        stores.extend(place for place in places.values() if place.location)
        set_up(run, places, *rest)

    monkeypatch.setattr(PlannedRun, "set_up", note_stores)
    options = {"client": client} if on_workers else {"memory": "4MiB"}
    eye, counts = np.eye(800), count(dask_graph, "pickle_stage")
    trace = oc.compile(lambda a: oc.cholesky(a).sum(), eye, scratch=tmp_path, **options)
    assert trace(eye) == 800
    counts.clear()
    assert [trace(4 * eye), trace(9 * eye)] == [1600, 2400]
    assert len(stores) == len({s.job for s in stores}) == len({s.location for s in stores}) >= 3
    assert not counts
    assert not list(tmp_path.iterdir())


def test_workers_follow_an_array_and_a_function_that_were_pickled_with_a_stage(client, count):
    array, scale = np.ones(3), [1.0]
    call = oc.compile(
        lambda x: oc.map_blocks(lambda block: block * scale[0], x + 2 * oc.asarray(array)),
        np.ones(3),
        client=client,
    )
    assert call(np.zeros(3)).tolist() == [2, 2, 2]
    array *= 2
    assert call(np.zeros(3)).tolist() == [4, 4, 4]
    scale[0] = 3.0
    assert call(np.zeros(3)).tolist() == [12, 12, 12]
    counts = count(dask_graph, "pickle_stage")
    assert call(np.ones(3)).tolist() == [15, 15, 15]
    assert not counts


def test_a_call_runs_on_a_worker_that_has_replaced_the_one_it_was_planned_for(tmp_path):
    stored = oc.save(np.arange(9000.0), tmp_path / "a.npy")
    settings = {"processes": False, "protocol": "tcp", "memory_limit": "64GiB"}
    with local_cluster(1, **settings) as cluster, Client(cluster, set_as_default=False) as client:
        product = oc.compile(lambda x: stored * x, np.ones(9000), client=client)
        assert product(np.ones(9000))[3] == 3
        first = set(client.nthreads())
        cluster.scale(2)
        client.wait_for_workers(2, timeout=60)
        client.retire_workers(list(first))
        assert first.isdisjoint(client.nthreads())
        assert product(np.full(9000, 2.0))[3] == 6


def test_workers_follow_a_function_that_has_no_fingerprint(client):
    generator = np.random.default_rng(0)
    noise = oc.compile(
        lambda x: oc.map_blocks(lambda block: block + generator.random(), x, dtype=float),
        np.zeros(1),
        client=client,
    )
    for _ in "ab":
        result = noise(np.zeros(1))
        assert result[0] == generator.random()


@pytest.mark.parametrize(("memory", "most"), [("1GiB", 1), ("3MiB", 2)])
def test_a_call_looks_at_a_file_once_or_if_it_reads_it_twice(memory, most, count, tmp_path):
    stored = oc.save(np.ones((800, 800)), tmp_path / "a.npy")
    call = oc.compile(lambda x: (stored @ x, stored[0] * x), np.ones(800), memory=memory)
    counts = count(FlatFile, "fingerprint")
    assert [each[0] for each in call(np.ones(800))] == [800, 1]
    assert counts["fingerprint"] == most


def test_an_exported_run_reads_a_large_array_in_memory_each_time():
    exported = oc.asarray(np.eye(700) * 700 + 1).sum(0).to_dask()
    assert exported.compute().tolist() == exported.compute().tolist() == [1400] * 700


def test_a_small_factor_of_an_array_is_kept_in_memory(count):
    factor = oc.cholesky(4 * np.eye(5))
    counts = count(LocalLocation, "put")
    assert oc.compile(lambda b: oc.cho_solve(factor, b), np.ones(5))(np.ones(5))[0] == 0.25
    assert not counts


def test_a_tiny_compiled_call_is_a_few_hundred_python_calls():
    negate, events = oc.compile(np.negative, np.ones(3)), []
    negate(np.ones(3))
    sys.setprofile(lambda frame, event, _: events.append((event, frame.f_globals["__name__"])))
    try:
        result = negate(np.ones(3))
    finally:
        sys.setprofile(None)
    assert result.tolist() == [-1, -1, -1]
    assert sum(event == "call" and name.startswith("outcore.") for event, name in events) < 190
