"""BLAS and LAPACK for compiled loops, on row-major matrices that begin where a vector does.

The routines' addresses are an argument, `blas`, since Numba cannot cache code that contains them.
A row-major matrix is its own transpose to Fortran, which is why operands and sides are swapped.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

GEMM, GEMV, HERK, TRSM, TRSV, POTRF = range(6)
PLAIN, TRANSPOSE, ADJOINT, UPPER, LEFT, RIGHT = map(np.uint8, b"NTCULR")


@cache
def find_routines(dtype: np.dtype) -> np.ndarray:
    """Return the addresses of the routines for `dtype`."""
    prefix = {"f": "s", "d": "d", "F": "c", "D": "z"}[dtype.char]
    names = "gemm", "gemv", "herk" if dtype.kind == "c" else "syrk", "trsm", "trsv"
    found = [get_cython_function_address("scipy.linalg.cython_blas", prefix + n) for n in names]
    found.append(get_cython_function_address("scipy.linalg.cython_lapack", prefix + "potrf"))
    return np.array(found, np.int64)


def _type_call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call a routine with a tuple of arguments, each passed by reference as Fortran expects.

    Integers become 32-bit ones, and floats take the dtype of the first vector.
    """
    element = next(kind.dtype for kind in arguments if isinstance(kind, types.Array))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = []
        for kind, value in zip(arguments, cgutils.unpack_tuple(builder, values[1]), strict=True):
            if isinstance(kind, types.Array):
                pointer = context.make_array(kind)(context, builder, value).data
            else:
                wanted = kind if kind == types.uint8 else types.int32
                wanted = element if isinstance(kind, types.Float) else wanted
                converted = context.cast(builder, value, kind, wanted)
                pointer = cgutils.alloca_once_value(builder, converted)
            pointers.append(builder.bitcast(pointer, cgutils.voidptr_t))
        routine = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
        builder.call(builder.inttoptr(values[0], routine.as_pointer()), pointers)
        return context.get_dummy_value()

    return types.void(address, arguments), generate


call: Any = intrinsic(_type_call)
