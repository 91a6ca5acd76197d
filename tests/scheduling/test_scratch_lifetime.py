"""Scratch lives as long as anything that reads it, and belongs to one process."""

import copy
import gc
import pickle
import subprocess
import sys
import time

import distributed
import numpy as np
import pytest

import outcore as oc

VALUE = np.eye(3) + 1


def persisted():
    return (oc.eye(3) + 1).persist()


@pytest.mark.parametrize(
    "reader",
    [
        lambda tensor: tensor.to_dask() + 0,
        lambda tensor: oc.asarray(tensor.to_dask()),
        lambda tensor: pickle.loads(pickle.dumps(tensor)),
        copy.deepcopy,
    ],
    ids=["to_dask", "and back", "pickled", "copied"],
)
def test_scratch_lasts_until_its_last_reader_goes(reader, scratch):
    other = reader(persisted())
    gc.collect()
    np.testing.assert_array_equal(other.compute(), VALUE)
    del other
    gc.collect()
    assert not list(scratch.iterdir())


def test_a_client_does_not_keep_the_inputs_of_its_finished_runs(client, scratch):
    tensor = persisted()
    np.testing.assert_array_equal((2 * tensor).compute(client=client), 2 * VALUE)
    del tensor
    deadline = time.monotonic() + 20
    while list(scratch.iterdir()):  # The client's thread lets go later.
        assert time.monotonic() < deadline
        time.sleep(0.1)
        gc.collect()


def test_futures_keep_the_scratch_of_an_array_that_is_gone(client, scratch):
    opened = distributed.Event("opened", client)

    def hold(block):
        distributed.Event("opened").wait(60)
        return block

    held = oc.map_blocks(hold, persisted(), dtype=float)
    future = client.compute(held.to_dask(client=client).sum())
    del held
    gc.collect()
    opened.set()
    assert future.result(60) == VALUE.sum()
    del future
    deadline = time.monotonic() + 60
    while list(scratch.iterdir()) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.05)
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("on_workers", [False, True])
def test_a_copy_that_outlives_the_scratch_says_so(on_workers, client):
    packed = pickle.dumps(persisted())
    with pytest.raises(oc.IntegrityError, match=r"scratch of a persisted tensor.*oc\.save"):
        pickle.loads(packed).compute(client=on_workers and client)


def test_a_forked_child_leaves_its_parents_scratch_alone():
    script = """
import os, sys, outcore as oc
kept = (oc.eye(3) + 1).persist()
if not os.fork():
    sys.exit(kept.sum().item() != 12)
assert os.wait()[1] == 0
assert kept.sum().item() == 12
"""
    subprocess.run([sys.executable, "-c", script], check=True)
