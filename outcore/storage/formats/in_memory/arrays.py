"""Arrays that are already in this process."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import scipy.sparse as sp
import xxhash

from outcore.base.dtypes import as_dtype
from outcore.base.errors import InvalidArgumentError
from outcore.base.pattern import MAX_SPARSE_EDGE, Pattern, balanced_starts
from outcore.base.regions import Grid, Region, Shape, band, boxes, extent, index, whole
from outcore.storage.files.mapped import find_memmap
from outcore.storage.source import Source
from outcore.storage.tiles.sparse import view_as_csr


def hash_arrays(*arrays: np.ndarray) -> str:
    """Hash the arrays' shapes, types and values, a small piece at a time."""
    digest = xxhash.xxh3_128()
    for array in arrays:
        find_memmap(array)  # This refuses a map whose file was cut short.
        digest.update(repr((array.shape, array.dtype.name, array.dtype.isnative)).encode())
        for part in boxes(whole(array.shape), band(array.shape, 2**17)):
            digest.update(np.ascontiguousarray(array[index(part)]).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _view_region(array: np.ndarray, region: Region, dtype: np.dtype) -> np.ndarray:
    find_memmap(array)  # This refuses a map whose file was cut short.
    view = array[index(region)]
    view = view.astype(dtype, copy=not view.flags.aligned)
    view.flags.writeable = False
    return view


class _Resident(Source):
    label, is_resident = "memory", True

    def fetched_bytes(self, region: Region) -> int:
        return 0


class MemoryArray(_Resident):
    """A NumPy array, which is viewed and not copied."""

    def __init__(self, array: np.ndarray, pattern: Pattern | None = None) -> None:
        self.dtype = as_dtype(array.dtype, "asarray")
        self.array, self.shape, self.pattern = array, array.shape, pattern
        self.nbytes = array.nbytes
        self.is_column_major = array.flags.f_contiguous and not array.flags.c_contiguous

    def fingerprint(self) -> str:
        return hash_arrays(self.array)

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        return _view_region(self.array, region, self.dtype)


class Argument(_Resident):
    """What a compiled function is called with. It has a `value` only during a call."""

    label = "an argument"
    value: np.ndarray | None = None

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape, self.dtype, self.nbytes = shape, dtype, math.prod(shape) * dtype.itemsize

    def _require_value(self) -> np.ndarray:
        if self.value is None:
            raise InvalidArgumentError(
                "compile: the plan would depend on the values of an argument, which differ from "
                "call to call. Take sorted ids and sparse patterns from outside the function, and "
                "do not compute, persist or save inside it"
            )
        return self.value

    def fingerprint(self) -> str:
        return hash_arrays(self._require_value())

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        return _view_region(self._require_value(), region, self.dtype)


class MemorySparse(_Resident):
    """A canonical CSR matrix, seen as tiles of at most `most` entries."""

    sparse = True
    pattern: Pattern

    def __init__(self, matrix: sp.csr_array, most: int = 2**18) -> None:
        self.matrix, self.shape = matrix, matrix.shape
        self.nbytes = matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes
        self.dtype = as_dtype(matrix.dtype, "asarray")
        # Kernels trust these indices, and SciPy does not check them when a matrix is made.
        if matrix.nnz and not 0 <= matrix.indices.min() <= matrix.indices.max() < self.shape[1]:
            raise InvalidArgumentError(
                f"asarray: a sparse matrix of shape {self.shape} has a column index outside it; "
                "correct its indices or its shape"
            )
        rows = balanced_starts(matrix.indptr, most, MAX_SPARSE_EDGE)
        longest_row = np.diff(matrix.indptr).max(initial=0)
        width = most if longest_row > most else max(1, self.shape[1])
        grid = Grid(self.shape, (rows, range(0, self.shape[1], width)))
        offsets = matrix.indptr[grid.edges(0)]
        if grid.counts[1] == 1:
            counts = np.diff(offsets)[:, None]
        else:
            ones = np.ones(matrix.nnz)
            counts = sp.csr_array((ones, matrix.indices // width, offsets), shape=grid.counts)
            counts.sum_duplicates()
        self.pattern = Pattern.of(grid, counts)

    @property
    def grain(self) -> Shape:
        return 1, self.pattern.grid.tile[1]

    def fingerprint(self) -> str:
        return hash_arrays(self.matrix.indptr, self.matrix.indices, self.matrix.data)

    def read(self, region: Region, out: np.ndarray | None = None) -> sp.csr_array:
        rows, columns = region
        if len(columns) < self.shape[1]:
            return self.matrix[index(region)[:2]]
        offsets = self.matrix.indptr[rows.start : rows.stop + 1]
        taken = slice(offsets[0], offsets[-1])
        parts = self.matrix.data[taken], self.matrix.indices[taken], offsets - offsets[0]
        return view_as_csr(parts, extent(region))


def hold_arrays(arrays: Mapping[str, np.ndarray], shape: Shape) -> Source:
    """Return the matrix whose `values` are in `arrays`, with `columns` and `offsets` if sparse."""
    if "offsets" not in arrays:
        return MemoryArray(arrays["values"])
    return MemorySparse(
        sp.csr_array((arrays["values"], arrays["columns"], arrays["offsets"]), shape)
    )
