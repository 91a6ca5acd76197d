"""Tasks read ahead and commit while they compute, within the plan and with the same bits."""

import threading
import time
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp

import outcore as oc
from cases import CASES, assert_right, stored
from helpers import dense
from outcore.scheduling.planning.overlap import Overlap
from outcore.scheduling.running.gate import MemoryGate
from outcore.storage.formats.flat import FlatFile
from outcore.storage.formats.tables.columns import Columns
from outcore.storage.tiles.dense import DenseStore
from outcore.storage.tiles.packed import RecordStore
from outcore.storage.tiles.sparse import SparseStore

STREAMING = [
    *("cholesky", "solve", "elementwise", "reshape", "diagonal", "sum", "shared_pass"),
    *("sparse_sum", "sparse_statistics", "segment_sum", "segment_prod_1d", "unsorted_sum"),
    *("cumprod", "grad_segment_prod", "matmul", "gram_complex", "sparse_matmul"),
]


@pytest.fixture(autouse=True)
def _four_cores(monkeypatch):
    monkeypatch.setattr("outcore.scheduling.planning.overlap.count_cores", lambda: 4)


@pytest.fixture
def slow_down(monkeypatch):
    """Makes reads wait as for a distant store, and gives the names of the threads that read."""
    readers = set()

    def delay(read):
        def delayed(*arguments):
            readers.add(threading.current_thread().name)
            time.sleep(0.003)
            return read(*arguments)

        return delayed

    def slow_down():
        for kind in (FlatFile, DenseStore, SparseStore):
            monkeypatch.setattr(kind, "read", delay(kind.read))
        return readers

    return slow_down


@pytest.mark.parametrize("name", STREAMING)
def test_a_slow_store_is_read_ahead_within_the_plan(name, slow_down, tmp_path):
    case, options = CASES[name], {"memory": "30MiB", "threads": 1}
    if name.startswith("segment"):  # Each tile then reads several pieces, as it does of large data.
        options["max_tile"] = 2**14
    if name == "cumprod":  # A tile's data is one read, which must fit into the spare memory.
        options["max_tile"] = 2**14
    arrays = case.inputs(np.random.default_rng(0), 1600)
    tensor = case.op(*stored(arrays, tmp_path, memory="6MiB"))
    expected = dense(oc.save(tensor, tmp_path / "quick", **options).compute())
    plan, readers = oc.plan(tensor, **options), slow_down()
    tracemalloc.start()
    try:
        result = oc.save(tensor, tmp_path / "slow", **options)
        assert tracemalloc.get_traced_memory()[1] <= plan.peak_memory <= plan.memory
    finally:
        tracemalloc.stop()
    assert any(each.startswith("outcore-reader") for each in readers)
    assert dense(result.compute()).tobytes() == expected.tobytes()
    assert_right(case, arrays, expected)


@pytest.mark.parametrize(("side", "given"), [(100, {}), (24, {"tolerance": 1e-10})])
def test_a_factors_records_are_read_ahead_from_a_slow_store(side, given, tmp_path, monkeypatch):
    def read_slowly(store, *arguments):
        readers.append(threading.current_thread().name)
        time.sleep(0.003)
        return read_fields(store, *arguments)

    line = sp.diags_array([-1, 2.1, -1], offsets=[-1, 0, 1], shape=(side, side))
    matrix, rhs = sp.csr_array(sp.kronsum(line, line)), np.linspace(0, 1, side**2)
    factor = oc.cho_factor(oc.asarray(matrix.toarray() if given else matrix), **given)
    solution = oc.save(factor, tmp_path / "factor", max_tile=96).solve(rhs)
    expected, readers, read_fields = solution.compute(threads=1), [], RecordStore.read_fields
    monkeypatch.setattr(RecordStore, "read_fields", read_slowly)
    assert solution.compute(threads=1).tobytes() == expected.tobytes()
    assert sum(each.startswith("outcore-reader") for each in readers) > len(readers) / 3
    np.testing.assert_allclose(matrix @ expected, rhs, atol=1e-6)


def test_a_local_table_is_decoded_on_its_tasks_thread(monkeypatch):
    def read_slowly(*arguments):
        readers.append(threading.current_thread().name)
        time.sleep(0.01)
        return read(*arguments)

    pq.write_table(pa.table({"v": np.arange(2.0**20)}), "a.parquet")
    readers, read, ids = [], Columns.read, np.zeros(2**20, np.int32)
    monkeypatch.setattr(Columns, "read", read_slowly)
    largest = oc.unsorted_segment_max(oc.open("a.parquet"), ids, 1)
    assert largest.compute(threads=1, max_tile=2**16).tolist() == [2**20 - 1]
    assert len(readers) > 8
    assert not any(each.startswith("outcore-reader") for each in readers)


def test_a_users_function_stays_on_its_tasks_thread(slow_down, tmp_path):
    def kernel(a, b):
        callers.add(threading.current_thread().name)
        return np.subtract.outer(a, b)

    (points,), callers = stored([np.arange(900.0)], tmp_path), set()
    slow_down()
    product = oc.pairwise(kernel, points, dtype=float) @ points
    product.compute(threads=1, max_tile=200)
    assert callers
    assert not any(each.startswith("outcore-reader") for each in callers)


def test_the_next_tile_is_computed_while_one_is_committed(tmp_path, monkeypatch):
    started, has_second_started, write = [], threading.Event(), DenseStore.write

    def count(block):
        started.append(block.shape)
        if len(started) > 1:
            has_second_started.set()
        return block

    def write_after_the_next_has_started(store, coord, block):
        assert has_second_started.wait(30)
        written.append(coord)
        write(store, coord, block)

    written, values = [], np.broadcast_to(oc.asarray(1.0), (1024, 1024))
    monkeypatch.setattr(DenseStore, "write", write_after_the_next_has_started)
    tensor = oc.map_blocks(count, values, dtype=float, whole_axes=1)
    monkeypatch.setattr("outcore.graph.core.reader.choose_band", lambda node, _: node.shape)
    assert oc.save(tensor, tmp_path / "out", threads=1).sum().item() == 2**20
    assert len(started) == len(written) > 1


@pytest.mark.parametrize(
    ("threads", "file_system", "is_behind"),
    [(3, "ext4", True), (4, "ext4", False), (4, "nfs4", True)],
)
def test_a_commit_takes_a_thread_if_a_core_is_spare_or_it_may_wait(
    threads, file_system, is_behind, tmp_path, monkeypatch
):
    def note_thread(*arguments):
        names.add(threading.current_thread().name)
        write(*arguments)

    names, write = set(), DenseStore.write
    monkeypatch.setattr(DenseStore, "write", note_thread)
    monkeypatch.setattr("outcore.base.temporary._find_file_system", lambda _: file_system)
    ones = np.broadcast_to(oc.asarray(1.0), (2**21,))
    assert oc.save(ones, tmp_path / "out", threads=threads).sum().item() == 2**21
    assert {each.startswith("outcore-writer") for each in names} == {is_behind}


def test_the_gate_admits_tasks_by_their_own_memory():
    gate, entered = MemoryGate(), threading.Event()

    def admit(size, overlap=Overlap()):  # noqa: B008
        return gate.admit(size, overlap, 100, lambda: None)

    def enter():
        with admit(50):
            entered.set()

    with admit(10), admit(60, Overlap(ahead=20, behind=30)) as slot:
        (waiting := threading.Thread(target=enter)).start()
        assert not entered.wait(0.1)
        slot.leave()
        assert entered.wait(30)
    waiting.join()


def test_overlap_leaves_room_for_an_object_stores_client():
    factor, options = oc.cholesky(oc.eye(16384) + 1), {"workers": 2, "memory": "512MiB"}
    local, remote = oc.plan(factor, **options), oc.plan(factor, scratch="memory://s", **options)
    assert remote.stages[-1].tile == local.stages[-1].tile
    assert remote.stages[-1].task_memory < local.stages[-1].task_memory - 32 * 2**20
    assert local.peak_memory < remote.peak_memory < 512 * 2**20


@pytest.mark.parametrize(("width", "sparse"), [(500, False), (500, True), (4, None)])
def test_sparse_operands_are_read_ahead(width, sparse, slow_down, tmp_path):
    a = sp.random_array((400, 60_000), density=0.01, rng=0, format="csr")
    b = sp.random_array((60_000, width), density=0.01, rng=1, format="csr")
    operands = stored([a, b.toarray() if sparse is None else b], tmp_path, memory="12MiB")
    product = oc.matmul(*operands, sparse=sparse)
    quick, readers = product.compute(threads=1), slow_down()
    slow = product.compute(threads=1)
    assert any(each.startswith("outcore-reader") for each in readers)
    np.testing.assert_array_equal(dense(slow), dense(quick))
    np.testing.assert_allclose(dense(slow), (a @ b).toarray())
