"""NumPy's .npy files, and the same elements with no header."""

from __future__ import annotations

import io
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from outcore.base.errors import FormatError, OutcoreError, UnsupportedError
from outcore.base.regions import Shape
from outcore.storage.files.location import Location
from outcore.storage.files.ranged_file import open_ranged
from outcore.storage.formats.flat import FlatFile, record_flat, view_flat
from outcore.storage.source import check_shape

_LONGEST_HEADER = 10_000  # This is NumPy's own limit, which it applies only after reading.
# NumPy evaluates the header as a Python literal, so a damaged one fails in all these ways.
_HEADER_ERRORS = ValueError, TypeError, LookupError, SyntaxError, TokenError, RecursionError


def open_flat(
    location: Location, dtype: np.dtype, shape: Shape, offset: int = 0, fortran: bool = False
) -> FlatFile:
    """Open a file of bare elements that start at byte `offset`."""
    return view_flat(record_flat(location), dtype, shape, offset, fortran)


def open_npy(location: Location) -> FlatFile:
    """Open a .npy file, reading only its header."""
    file = record_flat(location)
    with open_ranged(location, file.stat.size) as stream:
        shape, fortran, dtype = read_npy_header(stream, str(location))
        return view_flat(file, dtype, shape, stream.tell(), fortran)


def read_npy_header(file: BinaryIO | io.BufferedIOBase, label: str) -> tuple[Shape, bool, np.dtype]:
    """Return the shape, whether the elements are in Fortran order, and the dtype."""
    try:
        version = npy.read_magic(file)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"its format version is {version}")
        prefix = file.read(2 if version == (1, 0) else 4)
        if (length := int.from_bytes(prefix, "little")) > _LONGEST_HEADER:
            raise ValueError(f"its header claims {length} bytes")
        parse = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = parse(io.BytesIO(prefix + file.read(length)))
        if dtype.shape or not dtype.itemsize:
            raise ValueError(f"its elements are of the type {dtype}")
    except OutcoreError:  # The fault is the server's or the archive's, and it has its own remedy.
        raise
    except (*_HEADER_ERRORS, MemoryError) as error:
        raise FormatError(
            f"{label} is not a .npy file ({error}); write it again with np.save"
        ) from None
    if dtype == np.dtype("V2"):
        raise UnsupportedError(
            f"{label} holds 2-byte elements of no stated type, which is how np.save writes "
            "bfloat16. If they are bfloat16, pass np.load(path, mmap_mode='r').view("
            "ml_dtypes.bfloat16) to oc.asarray, which reads a .npy file a tile at a time"
        )
    check_shape(shape, dtype, label)
    return shape, fortran, dtype


def npy_header(shape: Shape, dtype: np.dtype) -> bytes:
    """The bytes that precede the elements of a C-ordered array in a .npy file."""
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()
