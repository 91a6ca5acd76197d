"""Element types."""

from collections.abc import Collection
from typing import Any

import numpy as np

from outcore.base.errors import UnsupportedError

# Importing ml_dtypes takes longer than all else that a worker loads. So this is only the name,
# which compares equal to the dtype, and `as_dtype` imports the package when it is given the name.
BFLOAT16: Any = "bfloat16"


def _parse_dtypes(names: str) -> tuple[np.dtype, ...]:
    return tuple(np.dtype(name) for name in names.split())


HALVES = (np.dtype("float16"), BFLOAT16)
LINALG = _parse_dtypes("float32 float64 complex64 complex128")
INEXACT = (*HALVES, *LINALG)
INTEGERS = _parse_dtypes("int8 int16 int32 int64 uint8 uint16 uint32 uint64")
COMPLEX = _parse_dtypes("complex64 complex128")
NUMERIC = (*INEXACT, *INTEGERS)
REAL = tuple(dtype for dtype in NUMERIC if dtype not in COMPLEX)
SUPPORTED = (*NUMERIC, np.dtype(bool))
QUANTIZED = dict(
    zip(
        ["quint8", "qint8", "quint16", "qint16", "qint32"],
        _parse_dtypes("uint8 int8 uint16 int16 int32"),
        strict=True,
    )
)


def as_dtype(spec: Any, op: str) -> np.dtype:
    """The native dtype that `spec` names; a quantized type gives its storage integer."""
    if isinstance(spec, str) and spec in QUANTIZED:
        return QUANTIZED[spec]
    if isinstance(spec, str) and spec == BFLOAT16:
        import ml_dtypes  # noqa: F401
    try:
        dtype = np.dtype(np.dtype(spec).type)
    except TypeError:
        raise UnsupportedError(
            f"{op}: {spec!r} is not a dtype; use a NumPy name such as 'float32', or 'bfloat16'"
        ) from None
    check_dtype(op, "the dtype", dtype, SUPPORTED)
    return dtype


def check_dtype(op: str, what: str, dtype: np.dtype, allowed: Collection[np.dtype]) -> None:
    """Refuse a dtype that `op` does not take. `what` names the operand in the message."""
    if dtype not in allowed:
        names = ", ".join(map(str, allowed))
        raise UnsupportedError(f"{op}: {what} is {dtype.name}; convert it to one of {names}")


def widen(dtype: np.dtype) -> np.dtype:
    """The type that arithmetic on `dtype` is carried out in: float32 for the 16-bit floats."""
    return np.dtype("float32") if dtype in HALVES else dtype


def widest(dtype: np.dtype) -> np.dtype:
    """The double-precision type that holds `dtype`, real or complex."""
    return np.dtype("complex128" if dtype.kind == "c" else "float64")


def real_of(dtype: np.dtype) -> np.dtype:
    """The type of the real part of a value of `dtype`."""
    return np.empty(0, dtype).real.dtype


def promote(*dtypes: np.dtype) -> np.dtype:
    """NumPy's common type, with bfloat16 acting as float32 where NumPy has no rule."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    return np.result_type(*(widen(dtype) if dtype == BFLOAT16 else dtype for dtype in dtypes))
