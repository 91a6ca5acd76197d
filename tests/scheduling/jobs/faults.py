"""Jobs that can be stopped at a known point, and ways to see what a run did."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np

import outcore as oc
from outcore.api.core.options import new_session
from outcore.api.running.calls import save_in, saving
from outcore.scheduling.options import resolve
from outcore.scheduling.session import Session

HERE = Path(__file__).resolve().parent
TIMEOUT = 120


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return found


class Gate:
    """A tile function that returns its block. Files steer it, so any process can.

    Each call takes a numbered ticket. From a chosen ticket on, calls wait or fail.
    """

    def __init__(self, folder):
        self.folder = str(folder)
        os.makedirs(self.folder, exist_ok=True)

    def __dask_tokenize__(self):
        """The files never change a block, so they are no reason to run a job again."""
        return "gate"

    def __call__(self, block):
        ticket = self._ticket()
        while ticket >= self._from("hold"):
            time.sleep(0.01)
        if ticket >= self._from("fail"):
            raise RuntimeError("the gate is shut")
        return block

    def _ticket(self):
        with open(f"{self.folder}/calls", "ab", buffering=0) as file:
            file.write(b"%9d\n" % os.getpid())
            return file.tell() // 10 - 1

    def _from(self, rule):
        try:
            return int(os.readlink(f"{self.folder}/{rule}"))
        except FileNotFoundError:
            return float("inf")

    @property
    def callers(self):
        """The process id of each call so far."""
        calls = Path(self.folder, "calls")
        return list(map(int, calls.read_text().split())) if calls.exists() else []

    def hold(self, after):
        os.symlink(str(len(self.callers) + after), f"{self.folder}/hold")

    def fail(self, after):
        os.symlink(str(len(self.callers) + after), f"{self.folder}/fail")

    def held(self, count=1):
        """Wait until `count` calls are held, and give their processes."""
        wait_until(lambda: len(self.callers) >= self._from("hold") + count)
        return self.callers[self._from("hold") :]

    def open(self):
        for rule in ("hold", "fail"):
            Path(self.folder, rule).unlink(missing_ok=True)

    def over(self, tensor):
        return oc.map_blocks(self, tensor, dtype=tensor.dtype)


def matrix(size=48, seed=0):
    half = np.random.default_rng(seed).integers(-3, 4, (size, size)).astype(float)
    return half @ half.T + size * np.eye(size)


def pipeline(source, gate):
    """The factor is stored, and freed before the first tile of the result passes the gate."""
    factor = oc.cholesky(source)
    product = factor.T @ factor
    return gate.over(product + product.max())


def pipeline_value(source):
    factor = np.linalg.cholesky(source)
    product = factor.T @ factor
    return product + product.max()


def save_with_progress(tensor, path, **options):
    """`oc.save`, giving its result and the Progress of its last run."""
    session, runs = new_session("save", options), []
    session.watchers = [lambda progress: nullcontext(runs.append(progress))]
    return save_in(saving(session, tensor, path, overwrite=False)), runs[-1]


def watched_save(tensor, path, overwrite=False, *, format=None, key=None, **options):
    """`oc.save`, giving the Progress of its run, or None if it needed none."""
    runs = []
    session = Session(resolve("save", options), [lambda run: nullcontext(runs.append(run))])
    save_in(saving(session, tensor, path, overwrite, format, key))
    return next((run for run in runs if run.plan.stages and not run.is_probe), None)


def interrupted_save(tensor, gate, path, after=3, **options):
    """Leave an unfinished job in which `after` tiles have passed the gate."""
    gate.fail(after)
    try:
        oc.save(tensor, path, **{"max_tile": 16, "threads": 1} | options)
    except RuntimeError as error:
        return error
    finally:
        gate.open()
    raise AssertionError("the job was not interrupted")


def job_folder(output):
    return Path(f"{output}.outcore-job")


def chunks(folder):
    """The committed tiles below a folder."""
    found = []
    for parent, _, names in os.walk(folder):  # unlike rglob, it lets folders vanish meanwhile
        inside = "c" in Path(parent).relative_to(folder).parts
        found += [Path(parent, n) for n in names if n == "c" or (inside and n.isdigit())]
    return sorted(found)


def writings(folder):
    """What tells one writing of each tile from another, even after a rename."""
    return {(path.stat().st_ino, path.stat().st_mtime_ns) for path in chunks(folder)}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in chunks(folder)}


def flip_bit(path, position=5):
    """Damage that a listing does not show."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[position] ^= 16
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextmanager
def python(*arguments, cwd=None, env=None, output=subprocess.PIPE, prefix=()):
    """A Python process that can import this module, and that is gone afterwards."""
    paths = os.pathsep.join([str(HERE), str(Path(oc.__file__).parents[1])])
    with subprocess.Popen(
        [*prefix, sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": paths} | (env or {}),
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def script(code, **options):
    # A process that was started in the background inherits SIGINT as ignored.
    head = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    return python("-c", f"{head}\nfrom faults import *\n{code}", **options)


def output_of(code, **options):
    with script(code, **options) as process:
        output, _ = process.communicate(timeout=TIMEOUT)
    assert process.returncode == 0, output
    return output
