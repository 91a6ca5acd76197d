"""Nested dissection by METIS, in a child process that runs this file as a script.

While METIS works, it traps SIGTERM and jumps out of whichever thread the signal reaches. That
crashes a process which should stop cleanly. The child imports neither NumPy nor outcore, so it
starts at once. It is not made by `multiprocessing`, which would run the user's script again.
"""

import os
import signal
import subprocess
import sys
from array import array
from typing import Any

_PR_SET_PDEATHSIG = 1


def dissect_here(offsets: Any, neighbours: Any) -> Any:
    """Return the order of a graph's vertices. Both vectors have METIS's type of integer."""
    import pymetis

    # On meshes, one pass of refinement saves a seventh of the time. Allowing uneven halves
    # gives smaller separators, which more than makes up for it.
    options = pymetis.Options(niter=1, ufactor=400)
    return pymetis.nested_dissection(pymetis.CSRAdjacency(offsets, neighbours), options=options)[0]


def dissect_in_child(offsets: Any, neighbours: Any) -> memoryview:
    """Do as `dissect_here` does. Raise `CalledProcessError` if the child fails."""
    code = offsets.dtype.char
    command = [sys.executable, "-P", __file__, code, str(len(offsets))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    graph = b"".join([offsets.data, neighbours.data])
    # An exception in this thread, such as a signal's, kills the child.
    done = subprocess.run(command, input=graph, capture_output=True, check=True, env=environment)
    # A start-up hook may have printed something first.
    return memoryview(done.stdout[-(len(offsets) - 1) * offsets.itemsize :]).cast(code)


def _serve(code: Any, count: int) -> None:
    if sys.platform != "win32":  # A signal may go to the whole job, and only the parent answers it.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    graph = memoryview(sys.stdin.buffer.read()).cast(code)
    if len(graph) != count + graph[count - 1]:
        sys.exit("the graph was cut short")
    sys.stdout.buffer.write(array(code, dissect_here(graph[:count], graph[count:])))


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]))
