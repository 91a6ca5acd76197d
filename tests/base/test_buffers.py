import time
import tracemalloc

import numpy as np

from outcore.base import buffers

SHAPE = (256, 1024)


def test_memory_comes_back_only_when_no_view_is_left():
    with buffers.reuse("a"):
        first = buffers.empty(SHAPE, "float64")
        address, view = first.ctypes.data, first.T[3:].view("int64")
        del first
        second = buffers.empty(SHAPE, "float64")
        assert not np.shares_memory(view, second)
        del view
        assert buffers.empty(SHAPE, "int64").ctypes.data == address


def test_a_pool_does_not_add_up_its_buffers_and_is_given_back_when_idle():
    buffers.release()
    tracemalloc.start()
    try:
        with buffers.reuse("b"):
            for rows in (*range(64, 1024, 64), 3, 100):
                buffers.empty((rows, 1024), "float64")
        assert tracemalloc.get_traced_memory()[1] < 1.2 * 2**23
        deadline = time.monotonic() + 30
        while tracemalloc.get_traced_memory()[0] > 2**17 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert tracemalloc.get_traced_memory()[0] <= 2**17
    finally:
        tracemalloc.stop()
