"""Runs that stand still halfway until a test lets them go on."""

import time

import numpy as np

import outcore as oc


def held_factor(gate, size=64):
    """A factor whose right half of the tiles waits until the file `gate` exists."""

    def kernel(a, b):
        deadline = time.monotonic() + 60
        while b[0] >= size // 2 and not gate.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return np.exp(-abs(a[:, None] - b))

    kernel.__dask_tokenize__ = lambda: "held"  # The clock and the gate never change a value.
    return oc.cholesky(oc.pairwise(kernel, np.arange(float(size)), dtype="float64"))


def interrupted_save(tensor, path, gate, **options):
    """Leave a job with some of its tiles committed, and the gate open."""
    run = oc.submit(tensor, path, **options)
    eventually(lambda: run.progress > 0.2)
    run._session.cancelled.set()
    if "client" in options:
        eventually(run.done)
    gate.touch()  # without a cluster, a run ends only when its tasks have
    assert run.cancel()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found
