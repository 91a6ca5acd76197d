"""Compiling a loop for one signature, once per machine."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, Literal

import numba
import numpy as np
from numba import types

Loop = Callable[..., Any]
Layout = Literal["C", "A"]


def reads(dtype: np.dtype, rank: int, layout: Layout = "C") -> types.Array:
    """A read-only array argument. It accepts writable arrays too, with no second compilation."""
    return types.Array(numba.from_dtype(dtype), rank, layout, readonly=True)


def writes(dtype: np.dtype, rank: int, layout: Layout = "C") -> types.Array:
    return types.Array(numba.from_dtype(dtype), rank, layout)


@cache
def _intrinsics_checksum() -> int:
    """Numba's cache watches only a loop's own file, and would miss a change to what it inlines."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))


def specialise(loop: Loop, variant: tuple[object, ...], *arguments: types.Type) -> Loop:
    """`loop` compiled for `arguments`. `variant` must tell it from its other specialisations.

    Each variant gets cache files of its own. Numba numbers the entries of a shared cache without
    a lock, so workers that compile different variants at once could swap their machine code.
    """
    copy = FunctionType(loop.__code__, loop.__globals__, closure=loop.__closure__)
    copy.__qualname__ = "_".join([loop.__name__, *map(str, variant), f"{_intrinsics_checksum():x}"])
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit([arguments], cache=True, **options)(copy)
    except (RuntimeError, OSError):  # There is nowhere to write the cache.
        return numba.njit([arguments], **options)(copy)
