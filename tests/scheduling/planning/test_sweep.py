"""No op's plan falls off a cliff, whatever the budget, the threads and the input's chunks.

By default each op gets one layout and a few budgets. With OUTCORE_FULL_SWEEP=1, it gets them all,
and many more compositions are drawn.
"""

import math
import os
import re
import zlib
from contextlib import nullcontext

import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from large_compositions import LargeComposition

import outcore as oc
from cases import CASES, assert_right
from outcore.api.core.options import new_session
from outcore.api.running.calls import save_in, saving
from outcore.scheduling.planning import budget

IS_FULL = bool(os.environ.get("OUTCORE_FULL_SWEEP"))
BUDGETS = (32, 48, 64, 96, 128, 200, 256, 512, 2048) if IS_FULL else (48, 96, 512)
THREADS = (1, 2, 8) if IS_FULL else (4,)
LAYOUTS = ("flat", "rows", "columns", "squares")

# How much worse a plan may get with more memory, and how far its reads may be from their bound.
MOST_SLOWDOWN = 2
MOST_EXTRA_READS = 4
MOST_TIMES_THE_BOUND = 16
# A composition may write this many times what a loop would keep, which allows for its partials.
MOST_TIMES_THE_SCRATCH = 8
MOST_TIMES_A_COPY = 2.1  # A solve that is stored also has its right-hand side stored.


def pick_layouts(name, layouts):
    return layouts if IS_FULL else [layouts[zlib.crc32(name.encode()) % len(layouts)]]


def choose_chunks(shape, layout, elements):
    """Return a chunk of about `elements`, whose edges have no common factor with the slabs'."""
    chunk, axes = [1] * len(shape), range(len(shape))
    for done, axis in enumerate(axes if layout == "columns" else axes[::-1]):
        room = elements / math.prod(chunk)
        wanted = room ** (1 / (len(shape) - done)) if layout == "squares" else room
        chunk[axis] = min(shape[axis], int(wanted) | 1)
    return tuple(chunk)


def store(path, layout, shape, dtype, values=None, elements=100_000):
    """Open a new array on the disk. Without `values` it takes no room there."""
    if layout == "flat":
        array = np.lib.format.open_memmap(path := f"{path}.npy", "w+", dtype, shape)
    else:
        chunks = choose_chunks(shape, layout, elements)
        array = zarr.create_array(path, shape=shape, dtype=dtype, chunks=chunks, compressors=None)
    if values is not None:
        array[...] = values
    del array
    return oc.open(path)


def make_large_inputs(case, layout, folder):
    """Return the case's inputs at a size far above the budgets, with values only where needed."""
    rng = np.random.default_rng(0)
    small = [case.inputs(rng, n) for n in (60, 120, 180)]
    if any(sp.issparse(each) or each.dtype.kind == "i" for each in small[0]):
        return store_all(case.inputs(rng, 1500), layout, folder, 100_000)
    tensors = []
    for position, arrays in enumerate(zip(*small, strict=True)):
        # Each size is a polynomial in n, of degree two at most.
        fits = np.polyfit([60, 120, 180], [array.shape for array in arrays], 2)
        shape = tuple(round(np.polyval(fit, 4500)) for fit in fits.T)
        tensors.append(store(folder / str(position), layout, shape, arrays[0].dtype))
    return tensors


def store_all(arrays, layout, folder, elements):
    return [
        oc.save(array, folder / f"{position}.zarr", memory="16MiB")
        if sp.issparse(array)
        else store(folder / str(position), layout, array.shape, array.dtype, array, elements)
        for position, array in enumerate(arrays)
    ]


def plan_or_take_advice(tensor, memory, threads):
    try:
        return oc.plan(tensor, memory=f"{memory}MiB", threads=threads)
    except oc.BudgetError as error:
        (advised,) = re.findall(r"at least (\d+)MiB", str(error))
    assert memory < int(advised) <= max(8 * memory, 128)
    return oc.plan(tensor, memory=f"{advised}MiB", threads=threads)


def bound_reads(plan, inputs):
    """Return the bytes of the inputs, the largest intermediate, and Hong and Kung's bound."""
    once = sum(
        oc.plan(each, memory="1GiB").bytes_read if each.is_sparse else each.nbytes
        for each in inputs
    )
    # An array in memory that the op itself brings is an input too.
    uploads = (each for each in plan.stages if each.name == "upload")
    once += sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in uploads)
    itemsize, largest = inputs[0].dtype.itemsize, max(s.bytes_written for s in plan.stages)
    return once + largest + itemsize * plan.flops / math.sqrt(plan.memory / plan.threads / itemsize)


def assert_no_cliff(tensor, inputs, budgets, threads):
    plans = [plan_or_take_advice(tensor, memory, threads) for memory in budgets]
    plans.sort(key=lambda plan: plan.memory)
    for position, plan in enumerate(plans):
        where = f"{plan.memory >> 20} MiB, {threads} threads"
        assert plan.peak_memory <= plan.memory, where
        assert plan.bytes_read <= MOST_TIMES_THE_BOUND * bound_reads(plan, inputs), where
        for poorer in plans[:position]:
            assert plan.seconds <= MOST_SLOWDOWN * poorer.seconds + 0.1, where
            assert plan.bytes_read <= MOST_EXTRA_READS * poorer.bytes_read + 2**26, where


@pytest.mark.parametrize(
    ("name", "layout"), [(name, each) for name in CASES for each in pick_layouts(name, LAYOUTS)]
)
def test_more_memory_never_makes_a_plan_much_worse(name, layout, tmp_path):
    inputs = make_large_inputs(CASES[name], layout, tmp_path)
    for threads in THREADS:
        assert_no_cliff(CASES[name].op(*inputs), inputs, BUDGETS, threads)


@pytest.mark.parametrize("name", ["prod", "quantized_chain", "unsorted_sum", "cumprod"])
def test_setting_memory_aside_for_numba_is_no_cliff(name, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "count_unloaded_numba", lambda: 120 * 2**20)
    inputs = make_large_inputs(CASES[name], "squares", tmp_path)
    for threads in THREADS:
        assert_no_cliff(CASES[name].op(*inputs), inputs, (192, 239, 240), threads)


@pytest.mark.parametrize("seed", range(1000 if IS_FULL else 40))
def test_a_composition_costs_about_what_a_loop_would(seed, tmp_path):
    case = LargeComposition(seed, lambda name, *rest: store(tmp_path / str(name), *rest))
    options = {"workers": 2, "memory": "512MiB"} if seed % 3 else {"threads": 4, "memory": "2GiB"}
    plan, text = oc.plan(*case.results, **options), " ".join(map(str, case.words))
    least_read = (
        case.read_bytes
        + case.stored_bytes
        + case.kept_bytes
        + 8 * plan.flops / math.sqrt(plan.memory / 8)
    )
    # Chunks that suit no reader are copied once, which the bound on reading makes necessary.
    written = sum(each.bytes_written for each in plan.stages if each.name != "retile")
    small = MOST_TIMES_THE_SCRATCH * (case.kept_bytes + 2**24)
    assert written <= small + MOST_TIMES_A_COPY * case.stored_bytes, text
    assert plan.bytes_read <= MOST_TIMES_THE_BOUND * least_read, text


def make_arrow(n):
    """Return a diagonal matrix with a full first row and a full first column."""
    line, zeros = np.arange(n), np.zeros(n, int)
    places = np.concatenate([line, zeros, line]), np.concatenate([line, line, zeros])
    return sp.csr_array((np.ones(3 * n), places))


@pytest.mark.parametrize(
    "product",
    [lambda a, v: a @ v, lambda a, v: a.T @ v, lambda a, v: v.T @ a],
    ids=["left", "transposed", "right"],
)
@pytest.mark.parametrize("kind", ["tridiagonal", "arrow"])
def test_sparse_products_have_no_cliff(kind, product, tmp_path):
    n = 200_000
    band = sp.diags_array([1.0, 2, 1], offsets=[-1, 0, 1], shape=(n, n))
    a = oc.save(band.tocsr() if kind == "tridiagonal" else make_arrow(n), tmp_path / "a.zarr")
    for width in (1, 16) if IS_FULL else (1,):
        inputs = a, store(tmp_path / f"v{width}", "flat", (n, width), "float64")
        for threads in {2, *THREADS}:
            assert_no_cliff(product(*inputs), inputs, (8, 32, 48, 64, 72, 256), threads)


QUICK_RUNS = (
    *("transpose", "slice", "standardize", "matmul", "matmul_long", "gram_complex", "reshape"),
    *("tril", "cho_solve", "segment_sum", "unsorted_sum"),
)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (n, each)
        for n in (CASES if IS_FULL else QUICK_RUNS)
        for each in pick_layouts(n, LAYOUTS[1:])
    ],
)
def test_a_run_reads_of_chunked_inputs_what_its_plan_says(name, layout, tmp_path):
    case = CASES[name]
    arrays = case.inputs(np.random.default_rng(0), 900)
    tensor = case.op(*store_all(arrays, layout, tmp_path, 40_000))
    session, runs = new_session("save", {"memory": "24MiB", "threads": 2}), []
    session.watchers = [lambda progress: nullcontext(runs.append(progress))]
    result = save_in(saving(session, tensor, tmp_path / "out", overwrite=False))
    assert_right(case, arrays, result.compute())
    counted, plan = runs[-1].bytes_read, runs[-1].plan
    assert counted <= 1.15 * plan.bytes_read
    assert counted >= 0.85 * plan.bytes_read or any(stage.is_bound for stage in plan.stages)
