"""A compiled function is planned once, and gives what compute would."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc
from cases import CASES, assert_right
from helpers import positive_definite
from outcore.scheduling.planning.lower import GraphPlanner
from outcore.storage.tiles.sparse import SparseStore


@pytest.fixture
def forbid_planning(monkeypatch):
    return lambda: monkeypatch.delattr(GraphPlanner, "lower")


@pytest.mark.parametrize("name", CASES)
def test_every_op_compiles_for_its_dense_arguments(name, forbid_planning):
    case = CASES[name]
    first, second = (case.inputs(np.random.default_rng(seed), 30) for seed in (0, 1))
    varying = [at for at, each in enumerate(first) if not sp.issparse(each) and each.dtype != int]

    def replace(values):
        given = dict(zip(varying, values, strict=True))
        return [given.get(at, each) for at, each in enumerate(first)]

    def function(*tensors):
        return case.op(*map(oc.asarray, replace(tensors)))

    if name == "tosparse":  # Its pattern follows from the values.
        with pytest.raises(ValueError, match="the plan would depend on the values"):
            oc.compile(function, *first)
        return
    compiled = oc.compile(function, *(first[at] for at in varying), max_tile=16)
    forbid_planning()
    calls = [[arrays[at] for at in varying] for arrays in (second, first, second)]
    for arguments, result in [(each, compiled(*each)) for each in calls]:
        assert_right(case, replace(arguments), result)


@pytest.fixture
def stored(tmp_path):
    matrix = sp.random_array((40_000, 40_000), density=1e-3, format="csr", rng=0)
    return matrix, oc.save(matrix, tmp_path / "a.zarr", memory="8MiB")


@pytest.mark.parametrize(("memory", "is_held"), [("128MiB", True), ("22MiB", False)])
def test_a_stored_matrix_stays_in_memory_only_if_it_fits(memory, is_held, stored, monkeypatch):
    (matrix, tensor), reads, read = stored, [], SparseStore.read
    (tensor @ np.ones(40_000)).compute()
    tracemalloc.start()
    try:
        product = oc.compile(lambda v: tensor @ v, np.zeros(40_000), memory=memory, threads=2)
        monkeypatch.setattr(SparseStore, "read", lambda *a: reads.append(1) or read(*a))
        for seed in range(3):
            vector = np.random.default_rng(seed).random(40_000)
            np.testing.assert_allclose(product(vector), matrix @ vector)
        assert tracemalloc.get_traced_memory()[1] < int(memory[:-3]) * 2**20
    finally:
        tracemalloc.stop()
    assert bool(reads) != is_held


@pytest.mark.parametrize("on_workers", [False, True])
def test_what_no_argument_affects_is_computed_once(on_workers, client, tmp_path):
    matrix = positive_definite(np.random.default_rng(0), 300)

    def count(block):
        with open(tmp_path / "calls", "a") as file:
            file.write(".")
        return block

    count.__dask_tokenize__ = lambda: "it only counts"
    factor = oc.cholesky(oc.map_blocks(count, matrix, dtype=float))
    solve = oc.compile(
        lambda b, scale: (oc.cho_solve(factor, b) * scale, (matrix @ b).sum()),
        np.zeros((300, 40)),
        1.0,
        client=on_workers and client,
    )
    calls = (tmp_path / "calls").read_text()
    for seed in range(3):
        b = np.random.default_rng(seed).random((300, 40))
        solution, total = solve(b, seed)
        np.testing.assert_allclose(solution, np.linalg.solve(matrix, b) * seed)
        assert total == pytest.approx((matrix @ b).sum())
    assert (tmp_path / "calls").read_text() == calls


def test_a_gradient_compiles_and_threads_may_share_it():
    slope = oc.compile(lambda x: oc.grad((x**3).sum(), [x])[0], np.zeros(2))
    with ThreadPoolExecutor(4) as pool:
        slopes = list(pool.map(lambda n: slope([n, 1]).tolist(), range(40)))
    assert slopes == [[3 * n * n, 3] for n in range(40)]


@pytest.mark.parametrize(
    "arguments", [(), (np.ones(4),), (np.ones(3, complex),), (sp.csr_array(np.ones((1, 3))),)]
)
def test_an_argument_unlike_its_example_is_refused(arguments):
    with pytest.raises(oc.OutcoreError, match=r"compile: .*argument"):
        oc.compile(np.negative, np.ones(3))(*arguments)


@pytest.mark.parametrize(
    "function",
    [
        lambda ids: oc.segment_sum([1.0, 2.0], ids),
        lambda ids: oc.segment_sum([1.0, 2.0], ids, 5),
        lambda ids: ids * 2 if ids.sum() > 0 else ids,
        lambda ids: ids.persist() + 1,
    ],
)
def test_a_plan_never_rests_on_an_examples_values(function):
    with pytest.raises(oc.OutcoreError, match="values of an argument"):
        oc.compile(function, [0, 1])


def test_a_file_that_changes_after_compiling_is_noticed(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3))
    add = oc.compile(lambda v: oc.open(tmp_path / "a.npy") + v, np.ones(3))
    np.save(tmp_path / "a.npy", np.zeros(3))
    with pytest.raises(oc.InputChangedError):
        add(np.ones(3))


@pytest.mark.parametrize("memory", ["6MiB", "256MiB"])
@pytest.mark.parametrize("wrap", [np.asarray, sp.csr_array])
def test_a_changed_array_does_not_mix_old_values_with_new_ones(wrap, memory):
    dense = 4 * np.eye(700)
    matrix, vector = wrap(dense), np.ones(700)
    compiled = oc.compile(
        lambda v: (oc.matmul(matrix, v), oc.asarray(matrix).sum(axis=0) * v), vector, memory=memory
    )
    (matrix.data if sp.issparse(matrix) else matrix)[:] *= 4
    direct, derived = compiled(vector)
    assert np.array_equal(direct, 16 * vector)
    assert np.array_equal(derived, 16 * vector)


REPEATED = {
    "compile": lambda t: partial(oc.compile(lambda v: t @ v, np.ones(3)), np.ones(3)),
    "matvec": lambda t: partial(t.matvec, np.ones(3)),
    "rmatvec": lambda t: partial(t.rmatvec, np.ones(3)),
    "dask.compute": lambda t: partial(lambda x: dask.compute(x)[0], (t @ t.T).sum(0) ** 0.5),
}


@pytest.mark.parametrize("call", REPEATED)
@pytest.mark.parametrize("kind", ["array", "expression", "stage", "closure", "dask"])
def test_a_repeated_call_follows_a_changed_input_as_compute_does(call, kind):
    array, scale = np.eye(3), [1.0]
    tensor = {
        "array": lambda: oc.asarray(array),
        "expression": lambda: np.sqrt(oc.asarray(array) ** 2),
        "stage": lambda: oc.asarray(array) @ oc.eye(3),
        "closure": lambda: oc.map_blocks(lambda block: block * scale[0], np.eye(3)),
        "dask": lambda: oc.asarray(da.eye(3).map_blocks(lambda b: b * scale[0], dtype=float)),
    }[kind]()
    repeat = REPEATED[call](tensor)
    assert repeat().tolist() == [1, 1, 1]
    array *= 2
    scale[0] = 2.0
    assert repeat().tolist() == [2, 2, 2]


@pytest.mark.parametrize("call", REPEATED)
@pytest.mark.parametrize("name", ["a.npy", "a.mtx", "a.zarr"])
def test_a_repeated_call_refuses_a_replaced_file_as_compute_does(call, name, tmp_path):
    repeat = REPEATED[call](oc.save(np.eye(3), tmp_path / name))
    assert repeat().tolist() == [1, 1, 1]
    oc.save(2 * np.eye(3), tmp_path / name, overwrite=True)
    for _ in "twice":
        with pytest.raises((oc.InputChangedError, oc.IntegrityError), match=name):
            repeat()


def test_a_repeated_call_refuses_a_replaced_store_behind_a_decoding_view():
    oc.save(np.eye(3, dtype="int16"), "a.zarr", attrs={"scale_factor": 2.0})
    repeat = REPEATED["compile"](oc.open("a.zarr"))
    assert repeat().tolist() == [2, 2, 2]
    oc.save(np.ones((3, 3), "int16"), "a.zarr", attrs={"scale_factor": 2.0}, overwrite=True)
    with pytest.raises(oc.IntegrityError, match=r"a\.zarr"):
        repeat()


def test_an_operand_with_no_fingerprint_is_kept_only_if_it_is_persisted(tmp_path):
    np.savetxt(gain := tmp_path / "gain.txt", [1.0])
    tensor = oc.map_blocks(lambda block: block * np.loadtxt(gain), np.eye(3))
    kept, follows = (REPEATED["compile"](each) for each in (tensor.persist(), tensor))
    np.savetxt(gain, [2.0])
    with pytest.warns(oc.OutcoreWarning, match=r"at every call.*loadtxt.*persist"):
        assert follows().tolist() == [2, 2, 2]
    assert kept().tolist() == [1, 1, 1]


def test_a_plan_follows_the_sorted_ids_that_it_was_made_for():
    ids = np.repeat([0, 1, 2], [90, 5, 5])
    total = oc.compile(lambda v: oc.segment_sum(v, ids, 3), np.ones(100), max_tile=2)
    ids[:] = np.repeat([0, 1, 2], [5, 5, 90])
    assert total(np.ones(100)).tolist() == [5, 5, 90]
