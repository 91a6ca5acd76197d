"""outcore is called inside a task: the user's own, or one of its own that runs their function."""

import dask
import distributed
import numpy as np
import pytest
from distributed import Client

import outcore as oc
from helpers import local_cluster

TIMEOUT = 60


@pytest.fixture(scope="module")
def default_client():
    """The default client, whose only worker has one thread and lives in this process."""
    settings = {"processes": False, "protocol": "tcp", "memory_limit": "64GiB"}
    with local_cluster(1, **settings) as cluster, Client(cluster) as client:
        yield client


def test_a_users_task_computes_on_its_own_thread(default_client):
    def total(size):
        tensor = oc.cholesky(4 * oc.eye(size)).sum()
        return tensor.compute(max_tile=4), oc.plan(tensor).workers, oc.plan(tensor).threads

    assert default_client.compute(dask.delayed(total)(8)).result(TIMEOUT) == (16, 0, 1)


def test_a_users_task_that_names_the_client_lends_its_thread(default_client):
    def total(size):
        tensor = oc.cholesky(4 * oc.eye(size)).sum()
        first = tensor.compute(max_tile=4, client=distributed.get_client())
        with distributed.worker_client() as client:
            return first, tensor.compute(client=client)

    assert default_client.submit(total, 8).result(TIMEOUT) == (16, 16)


def test_a_users_task_that_waits_for_a_submitted_run_lends_its_thread(default_client):
    def total(size):
        return oc.submit(oc.eye(size).sum(), client=distributed.get_client()).result(TIMEOUT / 2)

    assert default_client.submit(total, 8).result(TIMEOUT) == 8


def test_a_task_takes_its_share_of_the_worker_by_default(client):
    def plan():
        return oc.plan(oc.eye(30_000) + 1).memory

    assert 2**28 < client.submit(plan).result(TIMEOUT) < 0.7 * 2**30


@pytest.mark.parametrize("where", ["threads", "default_client", "client"])
def test_a_function_of_map_blocks_may_call_outcore(where, request):
    def double(block):
        return (oc.asarray(block) * 2).compute(max_tile=1)

    client = where != "threads" and request.getfixturevalue(where)
    tensor = oc.map_blocks(double, np.arange(4.0), dtype=float)
    assert oc.submit(tensor, client=client, max_tile=2).result(TIMEOUT).tolist() == [0, 2, 4, 6]


def test_a_function_on_a_worker_cannot_hand_work_back_to_the_cluster(default_client):
    def double(block):
        return (oc.asarray(block) * 2).compute(client=distributed.get_client())

    with pytest.raises(oc.OutcoreError, match="leave out client="):
        oc.submit(oc.map_blocks(double, np.arange(4.0), dtype=float)).result(TIMEOUT)
