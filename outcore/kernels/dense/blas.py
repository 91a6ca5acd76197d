"""In-place BLAS and LAPACK on row-major views, with the GIL released.

SciPy's Python wrappers hold the GIL and copy what is not Fortran-ordered, so the routines are
called through the pointers that SciPy exports for Cython. A row-major matrix is its own transpose
to Fortran, which is why sides and triangles are swapped below.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np

_PREFIX = {"f": "s", "d": "d", "F": "c", "D": "z"}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def _load_routine(name: str) -> Any:
    from scipy.linalg import cython_blas, cython_lapack

    module: Any = cython_blas if name in cython_blas.__pyx_capi__ else cython_lapack
    capsule = module.__pyx_capi__[name]
    signature = _capsule_name(capsule)
    if b", int *" not in signature:
        raise AssertionError(f"SciPy's {name} does not take 32-bit sizes: {signature!r}")
    arguments = [ctypes.c_void_p] * (signature.count(b",") + 1)
    return ctypes.CFUNCTYPE(None, *arguments)(_capsule_pointer(capsule, signature))


def call_routine(name: str, dtype: np.dtype, *arguments: bytes | int | np.ndarray) -> None:
    """Call the variant of a routine for `dtype`, with Fortran's own arguments."""
    pointers = [
        a.ctypes.data
        if isinstance(a, np.ndarray)
        else a
        if isinstance(a, bytes)
        else ctypes.byref(ctypes.c_int(a))
        for a in arguments
    ]
    _load_routine(_PREFIX[dtype.char] + name)(*pointers)


def _leading(matrix: np.ndarray) -> int:
    """Count the elements from one row to the next, or return 0 if BLAS cannot step that way."""
    (rows, columns), (row_step, column_step) = matrix.shape, matrix.strides
    if not matrix.flags.aligned or (columns > 1 and column_step != matrix.itemsize):
        return 0
    leading, rest = divmod(row_step, matrix.itemsize) if rows > 1 else (columns, 0)
    return leading if not rest and columns <= leading < 2**31 else 0


def _pass_operand(matrix: np.ndarray, dtype: np.dtype) -> tuple[bytes, np.ndarray, int]:
    matrix = matrix.astype(dtype, copy=False)
    if leading := _leading(matrix):
        return b"N", matrix, leading
    if leading := _leading(matrix.T):
        return b"T", matrix, leading
    return b"N", np.array(matrix, order="C"), matrix.shape[1]


def _pass_target(matrix: np.ndarray) -> tuple[np.ndarray, int]:
    if not matrix.flags.writeable or not _leading(matrix):
        raise AssertionError("BLAS needs a writable row-major target")
    return matrix, _leading(matrix)


def gemm(c: np.ndarray, a: np.ndarray, b: np.ndarray, alpha: float = 1.0) -> None:
    """Add `alpha * a @ b` to `c`."""
    if (a.shape[0], b.shape[1]) != c.shape or a.shape[1] != b.shape[0]:
        raise AssertionError(f"gemm: {a.shape} @ {b.shape} into {c.shape}")
    if not a.size or not b.size:
        return
    (a_flag, *left), (b_flag, *right) = _pass_operand(a, c.dtype), _pass_operand(b, c.dtype)
    sizes = c.shape[1], c.shape[0], a.shape[1]
    scale, one = np.array(alpha, c.dtype), np.array(1, c.dtype)
    arguments: Any = *sizes, scale, *right, *left, one, *_pass_target(c)
    call_routine("gemm", c.dtype, b_flag, a_flag, *arguments)


def rank_update(c: np.ndarray, a: np.ndarray, alpha: float, conjugate: bool) -> None:
    """Add alpha a aᴴ to the lower triangle of `c`, or alpha a aᵀ if not `conjugate`."""
    if not a.size:
        return
    hermitian = conjugate and c.dtype.kind == "c"
    flag, a, leading = _pass_operand(np.ascontiguousarray(a) if hermitian else a, c.dtype)
    name, scalar = ("herk", c.real.dtype) if hermitian else ("syrk", c.dtype)
    flag = b"C" if hermitian else b"T" if flag == b"N" else b"N"
    scale, one = np.array(alpha, scalar), np.array(1, scalar)
    call_routine(name, c.dtype, b"U", flag, *a.shape, scale, a, leading, one, *_pass_target(c))


def trsm(t: np.ndarray, b: np.ndarray, *, lower: bool, left: bool) -> None:
    """Replace b by t⁻¹ b if `left`, or else by b t⁻¹, reading only one triangle of t."""
    _apply_triangle("trsm", t, b, lower, left)


def trmm(t: np.ndarray, b: np.ndarray, *, lower: bool, left: bool) -> None:
    """Replace b by t b if `left`, or else by b t, reading only one triangle of t."""
    _apply_triangle("trmm", t, b, lower, left)


def _apply_triangle(name: str, t: np.ndarray, b: np.ndarray, lower: bool, left: bool) -> None:
    if not b.size:
        return
    flag, t, leading = _pass_operand(t, b.dtype)
    side, triangle = b"R" if left else b"L", b"U" if lower == (flag == b"N") else b"L"
    sizes, one = b.shape[::-1], np.array(1, b.dtype)
    call_routine(
        name, b.dtype, side, triangle, flag, b"N", *sizes, one, t, leading, *_pass_target(b)
    )


def trtri(t: np.ndarray) -> int:
    """Invert the lower triangle in place. Return 0, or the number of a zero pivot, from 1."""
    info = np.zeros((), np.int32)
    call_routine("trtri", t.dtype, b"U", b"N", t.shape[0], *_pass_target(t), info)
    return int(info)


def potrf(a: np.ndarray) -> int:
    """Factor the lower triangle in place. Return 0, or the number of the failing pivot, from 1."""
    info = np.zeros((), np.int32)
    call_routine("potrf", a.dtype, b"U", a.shape[0], *_pass_target(a), info)
    return int(info)


def clear_upper(a: np.ndarray) -> None:
    """Zero a square matrix above its diagonal."""
    if len(a) > 1:
        above, zero = a[:-1, 1:], np.zeros((), a.dtype)
        call_routine("laset", a.dtype, b"L", *above.shape, zero, zero, *_pass_target(above))
