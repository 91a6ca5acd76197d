"""The cache of compiled loops is shared, never stale, and optional."""

import os
import subprocess
import sys

import numpy as np
import pytest

from outcore.kernels.jit.compile import Input, Loop, jit

HELPER = """
from outcore.kernels.jit.compile import jit_helper
@jit_helper
def change(x):
    return x + {}
"""
LOOP = """
import sys
import numpy as np
from numba.core import event
from outcore.kernels.jit.compile import Input, jit
from helper import change

@jit
def first(values: Input):
    return change(values[0])

if sys.argv[1:]:
    print(flush=True)
    sys.stdin.read()
with event.install_recorder("numba:compile") as compilations:
    print(first(np.array([10])), bool(compilations.buffer))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "helper.py").write_text(HELPER.format(1))
    (tmp_path / "loop.py").write_text(LOOP)
    return tmp_path


def start(folder, *arguments, **variables):
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "NUMBA_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, "-B", "-W", "error", folder / "loop.py", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | paths | variables, **pipes)


def finish(process):
    with process:
        return process.stdout.read().strip()


def test_one_of_two_processes_compiles_and_only_a_helper_makes_that_stale(folder):
    processes = [start(folder, "wait") for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert sorted(map(finish, processes)) == ["11 False", "11 True"]
    (folder / "elsewhere").mkdir()
    (folder / "elsewhere" / "other.py").write_text("unrelated = 1")
    assert finish(start(folder)) == "11 False"
    (folder / "helper.py").write_text(HELPER.format(2))
    assert finish(start(folder)) == "12 True"


def test_a_loop_runs_with_nowhere_to_cache_it(folder):
    # A file in the way stops even root, which permissions would not.
    blocked = folder / "__pycache__"
    blocked.touch()
    variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    assert finish(start(folder, **variables)) == "11 True"
    assert not list(folder.rglob("*.nbi"))


def test_constants_and_dtypes_keep_their_own_code():
    def make_adder(step) -> Loop:
        def add(values: Input):
            return values[0] + step

        return jit(add)

    for step in (1, 2):
        add = make_adder(step)
        assert [add(np.array([10])), add(np.array([0.5]))] == [10 + step, 0.5 + step]


@pytest.mark.parametrize("suffix", ["nbc", "nbi"])
def test_a_file_that_a_crash_left_empty_is_made_again(folder, suffix):
    assert finish(start(folder)) == "11 True"
    (cached,) = folder.rglob(f"*.{suffix}")
    cached.write_bytes(b"")
    assert finish(start(folder)) == "11 True"
    assert cached.stat().st_size


def test_loops_are_compiled_although_the_users_own_are_not(tmp_path):
    script = (
        "import numba, outcore as oc; print(oc.segment_sum([1.0, 2.0], [0, 0]).item(), "
        "type(numba.njit(lambda: 1)).__name__)"
    )
    variables = os.environ | {"NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert printed.split() == ["3.0", "function"]
