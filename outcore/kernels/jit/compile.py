"""Compile loops with Numba, once a machine for each combination of dtypes that is used.

A loop's annotations fix the layouts of its arguments, so only a new dtype or rank compiles it
again. A loop may be a closure: its free variables are constants, and Numba leaves out the
branches that they rule out.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from pickle import UnpicklingError
from types import FunctionType
from typing import Annotated, Any

import numba
import numpy as np
from filelock import FileLock
from llvmlite.binding import get_host_cpu_features, get_host_cpu_name
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable
from xxhash import xxh64_hexdigest

Loop = Callable[..., Any]

# Inputs may be read-only. Arrays are C-contiguous unless they are called strided.
Input = Annotated[np.ndarray, "C", True]
Output = Annotated[np.ndarray, "C", False]
StridedInput = Annotated[np.ndarray, "A", True]
StridedOutput = Annotated[np.ndarray, "A", False]
# A matrix of any layout: its address, and the bytes to its next row and to its next column.
View = tuple[int, int, int]

_FIXED_TYPES = {
    int: types.int64,
    bool: types.boolean,
    np.float32: types.float32,
    View: types.UniTuple(types.int64, 3),
}
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_LONGEST_WAIT_SECONDS = 120


def jit(loop: Any) -> Loop:
    """Make `loop` callable from Python. It is compiled on first use, and releases the GIL."""
    annotations = [each.annotation for each in inspect.signature(loop).parameters.values()]
    generic = [at for at, annotation in enumerate(annotations) if annotation not in _FIXED_TYPES]
    sources = _hash_sources(Path(inspect.getfile(loop)).parent)
    variants: dict[Any, Loop] = {}
    lock = threading.Lock()

    @wraps(loop)
    def call(*arguments: Any) -> Any:
        key = tuple([(arguments[at].dtype, arguments[at].ndim) for at in generic])
        if key not in variants:
            with lock:
                if key not in variants:
                    signature = tuple(map(_numba_type, annotations, arguments))
                    variants[key] = _compile(loop, signature, sources)
        return variants[key](*arguments)

    return call


def jit_helper(function: Any) -> Any:
    """Make `function` callable from loops. It must lie in their folder, or in this one."""
    return register_jitable(error_model="numpy")(function)


def jit_inline(function: Any) -> Any:
    """Do as `jit_helper` does, and inline every call. That takes longer to compile."""
    return register_jitable(error_model="numpy", forceinline=True)(function)


def _numba_type(annotation: Any, argument: Any) -> types.Type:
    if annotation in _FIXED_TYPES:
        return _FIXED_TYPES[annotation]
    element = numba.from_dtype(argument.dtype)
    if isinstance(argument, np.generic):
        return element
    layout, readonly = annotation.__metadata__
    return types.Array(element, argument.ndim, layout, readonly=readonly)


@cache
def _hash_sources(folder: Path) -> str:
    """Hash all that a loop in `folder` may inline. Numba watches only the loop's own file."""
    paths = sorted([*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")])
    return xxh64_hexdigest(b"".join(path.read_bytes() for path in paths))


def _compile(loop: Any, signature: tuple[types.Type, ...], sources: str) -> Loop:
    # Numba numbers the entries under one name without a lock, so two processes could swap their
    # machine code. Everything that affects the code therefore goes into the name.
    cells = [cell.cell_contents for cell in loop.__closure__ or ()]
    constants = [getattr(value, "__name__", value) for value in cells]
    machine = get_host_cpu_name(), get_host_cpu_features().flatten(), sys.version, numba.__version__
    digest = xxh64_hexdigest(repr((sources, constants, signature, machine)).encode())
    copy = FunctionType(loop.__code__, loop.__globals__, closure=loop.__closure__)
    copy.__qualname__ = f"{loop.__name__}_{digest}"
    with _enable_compiler():
        try:
            compiled = _load_or_compile(copy, signature)
        except (
            RuntimeError,
            OSError,
        ):  # The cache cannot be written, so we do without it.
            compiled = numba.njit(**_OPTIONS)(copy)
            compiled.compile(signature)
    compiled.disable_compile()
    return compiled


def _load_or_compile(function: Any, signature: tuple[types.Type, ...]) -> Any:
    compiled, name = numba.njit(cache=True, **_OPTIONS)(function), function.__qualname__
    folder = Path(compiled.stats.cache_path)
    lock = FileLock(folder / f"{name}.lock", timeout=_LONGEST_WAIT_SECONDS)
    try:
        # One process compiles while the others wait. They then load the result side by side.
        if not any(folder.glob(f"*{name}*.nbc")):
            with lock:
                if not any(folder.glob(f"*{name}*.nbc")):
                    compiled.compile(signature)
        compiled.compile(signature)
    except (EOFError, UnpicklingError):  # Numba does not flush, so a crash can leave a file short.
        with lock:
            for damaged in folder.glob(f"*{name}*.nb[ci]"):
                damaged.unlink(missing_ok=True)
            compiled.compile(signature)
    return compiled


@contextmanager
def _enable_compiler() -> Iterator[None]:
    """Set NUMBA_DISABLE_JIT aside. It is for the user's own code, as these loops are not Python."""
    config: Any = numba.config
    with global_compiler_lock:
        was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
        try:
            yield
        finally:
            config.DISABLE_JIT = was_disabled
