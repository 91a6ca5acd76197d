"""Dask arrays as inputs. Dense blocks go straight from the workers that make them into tiles."""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from outcore.base.dtypes import INEXACT, as_dtype
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.base.regions import Region, Shape, index
from outcore.base.sparse_arrays import from_user, is_sparse
from outcore.storage.formats.in_memory.arrays import hash_arrays
from outcore.storage.source import Data, Entries, Source, Triplets
from outcore.storage.tiles.layout import Tiles


class _Lazy(Data):
    label = "a Dask array"
    rereads_to_fingerprint = True

    def __init__(self, array: Any) -> None:
        if math.isnan(array.size):
            raise InvalidArgumentError(
                "asarray: the Dask array's shape is unknown; call its compute_chunk_sizes() first"
            )
        self.array, self.shape = array, tuple(map(int, array.shape))
        self.dtype = as_dtype(array.dtype, "asarray")

    def fingerprint(self) -> str:
        # Dask's token stays the same when a store under the array changes, so the data is read.
        return hash_arrays(_summarize_blocks(self._check_blocks(cast=False), _hash_block).compute())

    def _check_blocks(self, cast: bool = True) -> Any:
        """The same array, in which a block that differs from its declaration is an error."""
        check = _BlockCheck(self.array.chunks, self.dtype, self.sparse, cast)
        return self.array.map_blocks(check, dtype=self.dtype, meta=_find_meta(self.array))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"array": None}  # Tasks read only its stored copy.


@dataclass(frozen=True)
class _BlockCheck:
    """Dask never compares a block with what its array declares, and joins blocks by casting."""

    chunks: tuple[Shape, ...]
    dtype: np.dtype
    sparse: bool
    cast: bool

    def __call__(self, block: Any, block_id: tuple[int, ...] = ()) -> Any:
        where = f"asarray: block {tuple(block_id or ())} of the Dask array"
        if np.ma.is_masked(block):
            raise InvalidArgumentError("asarray: the Dask array is masked; use da.ma.filled first")
        if is_sparse(block) != self.sparse:
            found, declared = ("dense", "sparse") if self.sparse else ("sparse", "dense")
            raise InvalidArgumentError(
                f"{where} is {found}, and the array's meta is {declared}; make all blocks alike, "
                "and pass an empty one as meta= where the array is made"
            )
        block = block if self.sparse else np.asarray(block)
        shape = tuple(sizes[at] for sizes, at in zip(self.chunks, block_id or (), strict=True))
        if block.shape != shape:
            raise InvalidArgumentError(
                f"{where} has shape {block.shape}, and its chunks declare {shape}; pass the true "
                "chunks= where the array is made, or call its compute_chunk_sizes()"
            )
        if block.dtype == self.dtype:
            return block
        values = from_user(block, "asarray").data if self.sparse else block  # type: ignore[union-attr]
        if not _survives_cast(values, self.dtype):
            raise InvalidArgumentError(
                f"{where} holds {block.dtype} values that its declared {self.dtype} cannot hold; "
                "pass the true dtype= where the array is made"
            )
        if self.cast and not self.sparse:
            return (block if self.dtype.kind == "c" else block.real).astype(self.dtype)
        return block


def _survives_cast(values: np.ndarray, dtype: np.dtype) -> bool:
    """Whether casting changes no value, except by rounding it to a nearby float."""
    if values.dtype.kind == "c" and dtype.kind != "c":
        return not values.imag.any() and _survives_cast(values.real, dtype)
    try:
        with np.errstate(all="ignore"):
            cast = values.astype(dtype)
    except (TypeError, ValueError, OverflowError):
        return False
    if dtype not in INEXACT:
        return np.array_equal(cast, values)
    infinite = np.isinf(cast)
    return np.array_equal(cast[infinite], values[infinite])


def _find_meta(array: Any) -> Any:
    from dask.array.utils import meta_from_array

    return meta_from_array(array)


def _summarize_blocks(array: Any, function: Callable[..., np.ndarray]) -> Any:
    meta = np.empty((0,) * array.ndim, np.uint64)
    return array.map_blocks(function, chunks=(1,) * array.ndim, dtype=np.uint64, meta=meta)


def _hash_block(block: Any) -> np.ndarray:
    matrix = from_user(block, "asarray")
    parts = [np.asarray(block)] if matrix is None else [matrix.indptr, matrix.indices, matrix.data]
    return np.full((1,) * block.ndim, int(hash_arrays(*parts)[:16], 16), np.uint64)


class DaskArray(_Lazy, Source):
    """A Dask array of dense blocks."""

    @property
    def grain(self) -> Shape:
        return tuple(max(1, int(size)) for size in self.array.chunksize)

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        return np.asarray(self._check_blocks()[index(region)].compute())

    def copy_into(self, place: Tiles, client: Any) -> None:
        """Compute the array with Dask, writing each tile where it is made."""
        if place.committed() == set(place.layout.tiles()):
            return
        array = self._check_blocks().rechunk(place.layout.grid.tile)
        _summarize_blocks(array, _TileTarget(place)).compute(scheduler=client or "threads")


class _TileTarget:
    def __init__(self, place: Tiles) -> None:
        self.place, self._token = place, uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self._token

    def __call__(self, block: Any, block_id: tuple[int, ...] = ()) -> np.ndarray:
        self.place.write(tuple(block_id or ()), np.asarray(block, self.place.dtype))
        return np.zeros((1,) * np.ndim(block), np.uint64)


class DaskEntries(_Lazy, Entries):
    """A Dask array of sparse blocks, which are fetched one at a time."""

    sparse = True

    @cached_property
    def count(self) -> int:  # type: ignore[override]
        return int(_summarize_blocks(self._check_blocks(), _count_block).compute().sum())

    def batches(self, memory: int, part: None = None) -> Iterator[Triplets]:
        starts = [np.cumsum([0, *sizes[:-1]]) for sizes in self.array.chunks]
        step, blocks = max(1, memory // 64), self._check_blocks().blocks
        for i, j in itertools.product(*map(range, self.array.numblocks)):
            matrix = from_user(blocks[i, j].compute(), "asarray")
            assert matrix is not None
            block = matrix.tocoo()
            for some in (slice(first, first + step) for first in range(0, block.nnz, step)):
                rows = block.row[some].astype(np.int64) + starts[0][i]
                columns = block.col[some].astype(np.int64) + starts[1][j]
                yield Triplets(rows, columns, block.data[some].astype(self.dtype))


def _count_block(block: Any) -> np.ndarray:
    return np.full((1, 1), block.nnz, np.uint64)


def wrap_dask(array: Any) -> Data:
    """The data of a Dask array, which is dense or sparse as its meta says."""
    if from_user(_find_meta(array), "asarray") is None:
        return DaskArray(array)
    if array.ndim != 2:
        raise UnsupportedError(
            f"asarray: the sparse Dask array has shape {array.shape}; reshape it to a matrix"
        )
    return DaskEntries(array)
