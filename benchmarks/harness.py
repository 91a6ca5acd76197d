"""Running contestants interleaved, each in a process of its own, and comparing their medians."""

import math
import os
import shutil
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil


class Target(NamedTuple):
    """`peer`'s median time over `ours` should be at least `speed`."""

    peer: str
    speed: float
    ours: str = "outcore"


@dataclass
class Workload:
    title: str
    prepare: Callable[[Path], None]
    # A contestant times its work with `with trial:`, and returns a sample of its result, or None.
    contestants: Mapping[str, Callable[["Trial"], object]]
    targets: Sequence[Target] = ()
    tolerance: float = 1e-9  # between samples, relative to their largest element


@dataclass
class Trial:
    folder: Path
    times: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    first: float | None = None  # If `times` are warm, this is the run that warmed them.
    peak: int = 0
    sample: object = None

    def __enter__(self):
        self._started = time.perf_counter()

    def __exit__(self, *_):
        self.times.append(time.perf_counter() - self._started)
        processes = psutil.Process().children(recursive=True) or [psutil.Process()]
        self.peak = max(self.peak, *(peak_memory(process.pid) for process in processes))

    def repeat(self, work, times=3):
        """Time `work` after one call that warms it up, and return its last result."""
        result = work()
        for _ in range(times):
            del result
            with self:
                result = work()
        return result

    def output(self, suffix=".zarr"):
        """A path that nothing has been written to."""
        return self.folder / "out" / f"{time.time_ns()}{suffix}"


def peak_memory(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")), 0)


@contextmanager
def workers(memory="512MiB", count=2):
    """Single-threaded worker processes, of which none may restart or spill."""
    import dask
    from distributed import Client, LocalCluster

    from outcore.cli.clusters import LEAN

    def state(dask_worker):
        return os.getpid(), dask_worker.data.cumulative_metrics.get(("disk-write", "count"), 0)

    with (
        dask.config.set(LEAN),  # as `outcore --workers` has it; the peers get it too
        LocalCluster(
            n_workers=count,
            threads_per_worker=1,
            memory_limit=memory,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=50,
        ) as cluster,
        Client(cluster) as client,
    ):
        before = client.run(state)
        yield client
        if memory == "512MiB" and (after := client.run(state)) != before:
            peaks = [peak_memory(pid) >> 20 for pid, _ in after.values()]
            raise AssertionError(f"a worker restarted or spilled; their peaks are {peaks} MiB")


def _perform(contestant, folder):
    import dask

    dask.config.set({"outcore.progress": False, "temporary-directory": str(folder / "out")})
    trial = Trial(folder)
    trial.sample = contestant(trial)
    return trial


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(workload, folder, repeats, only=()):
    """Each contestant's trials."""
    if not (folder / "prepared").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        in_new_process(workload.prepare, folder)
        (folder / "prepared").touch()
    trials = {name: [] for name in workload.contestants if not only or name in only}
    for _ in range(repeats):
        for name, done in trials.items():
            shutil.rmtree(folder / "out", ignore_errors=True)
            (folder / "out").mkdir()
            os.sync()  # or one contestant would pay for writing back another's output
            done.append(in_new_process(_perform, workload.contestants[name], folder))
    shutil.rmtree(folder / "out")
    return trials


def check_agreement(workload, trials):
    samples = [(n, t.sample) for n, done in trials.items() for t in done if t.sample is not None]
    for name, sample in samples[1:]:
        expected = np.asarray(samples[0][1])
        bound = workload.tolerance * abs(expected).max()
        np.testing.assert_allclose(sample, expected, rtol=0, atol=bound, err_msg=name)


def list_times(trials):
    return [seconds for trial in trials for seconds in trial.times]


def report(workload, trials):
    """Print the medians and the ratios, and say whether every target was met."""
    times = {name: list_times(done) for name, done in trials.items()}
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(f"\n{workload.title}")
    for name, done in trials.items():
        spread = f"{min(times[name]):.3g} to {max(times[name]):.3g}, {len(times[name])} runs"
        peak = math.ceil(max(trial.peak for trial in done) / 2**20)
        first = [f"first run {done[-1].first:.2f} s"] if done[-1].first else []
        notes = "; ".join(first + done[-1].notes)
        print(f"  {name:26} {medians[name]:8.3g} s ({spread}) {peak:6} MiB  {notes}".rstrip())
    met = True
    for peer, speed, ours in workload.targets:
        if peer in medians and ours in medians:
            ratio = medians[peer] / medians[ours]
            met &= ratio >= speed
            verdict = "met" if ratio >= speed else "MISSED"
            print(f"  {ours}: {ratio:.2f} times the speed of {peer}; target {speed:g}: {verdict}")
    return met
