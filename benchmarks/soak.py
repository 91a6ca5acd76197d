"""Kill a worker or the driver at seeded random moments, and check each job that comes out of it.

    python benchmarks/soak.py [--kills 100] [--seed 0]

Every process is forked from this one once it has loaded outcore's kernels, so a trial costs no
start-up time. That needs Linux, and this process must never start a thread that stays.
"""

import argparse
import asyncio
import logging
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import distributed
import numpy as np
import scipy.sparse as sp

import outcore as oc
from outcore.storage.tiles.store import TileStore

HANG_SECONDS = 120
WORKERS = 2
# Who is killed, and where the job runs before and after.
SCENARIOS = {
    "worker": ("cluster", "cluster"),
    "driver on threads": ("threads", "threads"),
    "driver on a cluster": ("cluster", "cluster"),
    "driver, threads to cluster": ("threads", "cluster"),
    "driver, cluster to threads": ("cluster", "threads"),
}
FORK = multiprocessing.get_context("fork")


def decay(a, b):
    return np.exp(-abs(a[:, None] - b))


def make_jobs(folder):
    """Each job's tensor, and its value from NumPy."""
    rng = np.random.default_rng(0)

    def file(name, values):
        np.save(folder / f"{name}.npy", values)
        return oc.open(folder / f"{name}.npy")

    half = rng.standard_normal((384, 384))
    a, b = half @ half.T / 384 + np.eye(384), half[:, :100]
    thin = half * (rng.random(half.shape) < 0.05)
    rows, ids = 1 + rng.standard_normal((3000, 64)) / 9, np.sort(rng.integers(0, 1200, 3000))
    products = np.ones((ids[-1] + 1, 64))
    np.multiply.at(products, ids, rows)
    codes = rng.integers(0, 256, (2, 320, 320), "uint8")
    x, y = (oc.QuantizedTensor(file(f"codes{i}", codes[i]), 0, 255) for i in (0, 1))
    half.tofile(folder / "half.bin")
    factor, right = oc.cholesky(file("a", a)), file("b", b)
    solved = np.linalg.solve(a, b)
    line, order = (
        sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(11, 11)),
        rng.permutation(1331),
    )
    mesh = sp.kronsum(sp.kronsum(line, line), line, format="csr")[order][:, order]
    sp.save_npz(folder / "mesh.npz", mesh)
    mesh_factor, mesh_solved = (
        oc.cho_factor(oc.open(folder / "mesh.npz")),
        np.linalg.solve(mesh.toarray(), np.ones(1331)),
    )
    points = rng.random(384)
    kernel = oc.add_diagonal(oc.pairwise(decay, points), 1)
    kernel_solved = np.linalg.solve(decay(points, points) + np.eye(384), np.ones(384))
    return {
        "low-rank factor": (oc.cho_factor(kernel, tolerance=1e-11), kernel_solved),
        "immutable_const": (oc.immutable_const(folder / "half.bin", "float64", half.shape), half),
        "cholesky": (factor, np.linalg.cholesky(a)),
        "cho_factor": (mesh_factor, mesh_solved),
        "sparse solve": (mesh_factor.solve(file("ones", np.ones(1331))), mesh_solved),
        "sparse_matmul": (oc.sparse_matmul(file("thin", thin), right, a_is_sparse=True), thin @ b),
        "segment_prod": (oc.segment_prod(file("rows", rows), file("ids", ids)), products),
        "quantized_mul": (oc.quantized_mul(x, y), codes[0].astype("int32") * codes[1]),
        "several ops": (oc.relu(right.T @ oc.cho_solve(factor, right)), (b.T @ solved).clip(0)),
    }


class Ledger:
    """One file in which every process notes the tiles that it begins and commits."""

    def __init__(self, path):
        self.path = path
        buffer, write = TileStore.buffer, TileStore.write

        def noted_buffer(store, coord):
            self.note("began", f"{store.location}/{store.name(coord)}")
            return buffer(store, coord)

        def noted_write(store, coord, block):
            write(store, coord, block)
            self.note("committed", f"{store.location}/{store.name(coord)}")

        TileStore.buffer, TileStore.write = noted_buffer, noted_write

    def note(self, event, tile):
        with open(self.path, "ab", buffering=0) as file:
            file.write(f"{event} {tile}\n".encode())

    def note_files(self, folder):
        """A killed process may have committed a tile and not have said so."""
        for parent, _, names in os.walk(folder):
            for name in filter(str.isdigit, names):
                self.note("committed", f"{parent}/{name}")

    def clear(self):
        self.path.write_text("")

    def __len__(self):
        return self.path.read_text().count("\n")

    def computed_again(self):
        committed, again = set(), 0
        for event, tile in (line.split(" ", 1) for line in self.path.read_text().splitlines()):
            again += event == "began" and tile in committed
            if event == "committed":
                committed.add(tile)
        return again


def fork(function, *arguments):
    process = FORK.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def kill(process):
    process.kill()
    process.join()


class Cluster:
    def __init__(self, folder):
        self.folder, (receiver, sender) = folder, FORK.Pipe(duplex=False)
        self.scheduler = fork(lambda: asyncio.run(self._schedule(sender)))
        self.address = receiver.recv()
        self.workers = [self._new_worker() for _ in range(WORKERS)]

    async def _schedule(self, sender):
        where = {"host": "127.0.0.1", "port": 0, "dashboard_address": "127.0.0.1:0"}
        async with distributed.Scheduler(**where, dashboard=False) as scheduler:
            sender.send(scheduler.address)
            await scheduler.finished()

    async def _work(self):
        where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        sizes = {"nthreads": 1, "memory_limit": "4GiB", "local_directory": str(self.folder)}
        async with distributed.Worker(self.address, **where, **sizes) as worker:
            await worker.finished()

    def _new_worker(self):
        return fork(lambda: asyncio.run(self._work()))

    def replace_worker(self, position):
        kill(self.workers[position])
        self.workers[position] = self._new_worker()

    def close(self):
        for process in (*self.workers, self.scheduler):
            kill(process)


def drive(tensor, path, address):
    client = distributed.Client(address) if address else False
    if client:
        client.wait_for_workers(WORKERS)
    where = {"client": client, "threads": None if client else 2}
    oc.save(tensor, path, max_tile=64, memory="1GiB", progress=False, **where)


def value_at(path):
    stored = oc.open(path)
    if isinstance(stored, oc.Factor):  # A solve reads every entry of the factor.
        stored = stored.solve(np.ones(stored.shape[0]))
    return getattr(stored, "codes", stored).compute(progress=False)


class Soak:
    def __init__(self, folder):
        self.jobs, self.outputs = make_jobs(folder), folder / "outputs"
        self.out, self.ledger = self.outputs / "out.zarr", Ledger(folder / "ledger")
        for tensor, _ in self.jobs.values():  # loads the kernels
            self._clear()
            drive(tensor, self.out, None)
        self.cluster = Cluster(folder)
        self._uninterrupted = {}

    def _clear(self):
        shutil.rmtree(self.outputs, ignore_errors=True)
        self.ledger.clear()

    def _start(self, job, where):
        address = self.cluster.address if where == "cluster" else None
        return fork(drive, self.jobs[job][0], self.out, address)

    def uninterrupted(self, job, where):
        """The bytes of the result, and how many events the ledger gets."""
        if (job, where) not in self._uninterrupted:
            self._clear()
            self._start(job, where).join(HANG_SECONDS)
            self._uninterrupted[job, where] = value_at(self.out).tobytes(), len(self.ledger)
        return self._uninterrupted[job, where]

    def trial(self, job, scenario, rng):
        """What went wrong, or None if the job ended before the moment came."""
        before, after = SCENARIOS[scenario]
        bits, events = self.uninterrupted(job, before)
        moment, delay, victim = rng.randint(0, events), rng.uniform(0, 0.01), rng.randrange(WORKERS)
        self._clear()
        driver, deadline = self._start(job, before), time.monotonic() + HANG_SECONDS
        while len(self.ledger) < moment and driver.is_alive() and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(delay)
        if driver.exitcode == 0:
            return None
        if scenario == "worker":
            self.cluster.replace_worker(victim)
        elif driver.is_alive():
            kill(driver)
        self.ledger.note_files(self.outputs)
        if scenario != "worker" and driver.exitcode <= 0:
            driver = self._start(job, after)
        driver.join(max(0, deadline - time.monotonic()))
        if driver.exitcode != 0:
            fault = "hangs" if driver.is_alive() else "failed runs"
            kill(driver)
            return Counter([fault])
        value, expected = value_at(self.out), self.jobs[job][1]
        right = value.tobytes() == bits and np.allclose(value, expected, rtol=1e-9, atol=1e-9)
        return +Counter(
            {
                "wrong results": int(not right),
                "committed tiles computed again": self.ledger.computed_again(),
                "leftover folders": len(os.listdir(self.outputs)) - 1,
            }
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable()  # Dask reports every kill at length
    faults, kills, began = Counter(), Counter(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder).resolve())
        try:
            for number in range(options.kills):
                rng = random.Random(f"{options.seed}/{number}")
                job = list(soak.jobs)[number % len(soak.jobs)]
                scenario = "worker" if rng.random() < 0.5 else rng.choice(list(SCENARIOS)[1:])
                while (found := soak.trial(job, scenario, rng)) is None:
                    pass
                faults += found
                kills[scenario] += 1
                print(f"{number + 1:4} {job:16} {scenario:27} {dict(found) or 'ok'}", flush=True)
        finally:
            soak.cluster.close()
    print(f"\n{kills.total()} kills in {time.monotonic() - began:.0f} s: {dict(kills)}")
    names = "wrong results", "hangs", "failed runs", "committed tiles computed again"
    for name in (*names, "leftover folders"):
        print(f"{name}: {faults[name]}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
