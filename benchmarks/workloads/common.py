"""Inputs and yardsticks that several workloads use."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import outcore as oc
from harness import workers


def nothing_to_prepare(folder):
    pass


def write_rows(path, shape, dtype, rows_of):
    """Write a .npy file from `rows_of(rng, rows)`, a band at a time."""
    rng, step = np.random.default_rng(0), max(1, 2**24 // int(np.prod(shape[1:])))
    with open(path, "wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for first in range(0, shape[0], step):
            rows = range(first, min(first + step, shape[0]))
            file.write(np.ascontiguousarray(rows_of(rng, rows), dtype).data)


def write_positive_definite(path, size):
    half = np.random.default_rng(0).standard_normal((size, 32)) / 32**0.5

    def rows_of(rng, rows):
        return half[rows] @ half.T + np.eye(len(rows), size, rows.start)

    write_rows(path, (size, size), "float64", rows_of)


def warm_cache(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            read_bytes(path)


def read_bytes(*paths):
    """The bare read: two threads, each copying its half of every file through one buffer."""

    def read(half):
        buffer = bytearray(2**18)
        for path in paths:
            size = path.stat().st_size
            with open(path, "rb", buffering=0) as file:
                for offset in range(half * (size // 2), (half + 1) * (size // 2), len(buffer)):
                    os.preadv(file.fileno(), [buffer], offset)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(read, (0, 1)))


def bare_copy(trial, inputs, size, times=5):
    """Two threads read the `inputs`, and write `size` bytes from one buffer in files of 32 MiB."""
    paths = [path for name in inputs for path in trial.folder.glob(name) if path.is_file()]
    count = max(2, size // 2**25)
    buffer = np.random.default_rng(0).bytes(size // count)
    for _ in range(times + 1):
        clear_outputs(trial)
        (folder := trial.output()).mkdir()
        outputs = [folder / str(number) for number in range(count)]
        with ThreadPoolExecutor(2) as pool, trial:
            read_bytes(*paths)
            list(pool.map(lambda path: path.write_bytes(buffer), outputs))
    del trial.times[0]


def fixed_time(seconds, trial):
    """A target that is a time, as a contestant."""
    trial.times.append(seconds)


def gemm_rate(trial, flops, dtype):
    """Records the time that `flops` take at the rate of a two-thread in-memory product."""
    size = 6144
    a, b, c = (np.random.default_rng(i).random((size, size), dtype) for i in range(3))
    np.matmul(a[:2048], b, out=c[:2048])
    trial.repeat(lambda: np.matmul(a, b, out=c), times=2)
    trial.notes.append(f"{2 * size**3 / min(trial.times) / 1e9:.0f} GFLOP/s at best, n = {size}")
    trial.times = [seconds * flops / (2 * size**3) for seconds in trial.times]


def saved_on_workers(trial, tensor_of, sample_of, times=0, on_start=None):
    """Time `oc.save` on two workers of 512 MiB. With `times`, the first run only warms them."""
    warm_cache(trial.folder)
    with workers() as client:
        if on_start:
            client.run(on_start)

        def save():
            return oc.save(tensor_of(trial.folder), trial.output(), memory="512MiB")

        started = time.perf_counter()
        with trial:
            result = save()
        if times:
            trial.first = time.perf_counter() - started
            trial.times.clear()
            for _ in range(times):
                clear_outputs(trial)
                with trial:
                    result = save()
    return sample_of(result).compute()


def clear_outputs(trial):
    for path in (trial.folder / "out").glob("*.zarr"):
        shutil.rmtree(path)


def dask_to_zarr(trial, array_of, sample_of, times=0, memory="8GiB"):
    """The same for dask.array, on workers with the memory that it needs."""
    import dask.array as da
    import zarr

    warm_cache(trial.folder)
    trial.notes.append(f"{memory} workers")
    with workers(memory):
        for _ in range(times + 1):
            clear_outputs(trial)
            path = trial.output()
            with trial:
                da.to_zarr(array_of(trial.folder), path, compressors=None)
        del trial.times[: bool(times)]
    return sample_of(zarr.open_array(path, mode="r"))


def dask_open(path, chunks):
    """A .npy file as a Dask array whose tasks each map their own block, as Dask's docs advise."""
    import dask.array as da

    whole = np.load(path, mmap_mode="r")

    def load(block_info=None):
        place = tuple(slice(*span) for span in block_info[None]["array-location"])
        return np.array(np.load(path, mmap_mode="r")[place])

    chunks = da.core.normalize_chunks(chunks, whole.shape)
    return da.map_blocks(load, chunks=chunks, dtype=whole.dtype, meta=np.empty((0,) * whole.ndim))


def tensorflow():
    os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
    import tensorflow

    return tensorflow


def corner(matrix):
    return matrix[-64:, -64:]
