"""Compiling this package's loops for the arrays that they are given."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numba
import numpy as np

from outcore.kernels.jit.compile import specialise

# A helper is compiled into the kernels that call it.
helper: Callable[[Any], Any] = numba.njit(error_model="numpy")


def kernel(loop: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `loop` when it is first called. It takes vectors, integers and flags.

    A read-only or strided vector is copied, so that each dtype needs only one compilation.
    """

    @cache
    def compile_for(*kinds: Any) -> Callable[..., Any]:
        types = [
            numba.from_dtype(kind)[::1] if isinstance(kind, np.dtype) else numba.int64
            for kind in kinds
        ]
        letters = "".join(kind.char for kind in kinds if isinstance(kind, np.dtype))
        # Some file systems do not tell the letters of real and complex dtypes apart.
        return specialise(loop, (letters.replace("F", "c").replace("D", "z"),), *types)

    @wraps(loop)
    def call(*arguments: Any) -> Any:
        kinds = [each.dtype if isinstance(each, np.ndarray) else int for each in arguments]
        return compile_for(*kinds)(*map(_convert, arguments))

    return call


def _convert(argument: Any) -> Any:
    if not isinstance(argument, np.ndarray):
        return int(argument)
    return argument if argument.flags.carray else argument.copy()
