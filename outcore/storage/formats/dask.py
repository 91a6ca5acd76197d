"""Dask arrays as inputs. Dense blocks go straight from the workers that make them into tiles."""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from outcore.base.dtypes import as_dtype
from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import Region, Shape, index
from outcore.base.sparse_arrays import from_user
from outcore.storage.formats.arrays import hash_arrays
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
        return hash_arrays(_per_block(self.array, _hash_block).compute())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"array": None}  # tasks read its stored copy, never the array


def _per_block(array: Any, function: Callable[..., np.ndarray]) -> Any:
    meta = np.empty((0,) * array.ndim, np.uint64)
    return array.map_blocks(function, chunks=(1,) * array.ndim, dtype=np.uint64, meta=meta)


def _hash_block(block: Any) -> np.ndarray:
    matrix = from_user(block, "asarray")
    parts = [np.asarray(block)] if matrix is None else [matrix.indptr, matrix.indices, matrix.data]
    return np.full((1,) * block.ndim, int(hash_arrays(*parts)[:16], 16), np.uint64)


class DaskArray(_Lazy, Source):
    @property
    def grain(self) -> Shape:
        return tuple(max(1, int(size)) for size in self.array.chunksize)

    def read(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        return np.asarray(self.array[index(region)].compute(), self.dtype)

    def copy_into(self, place: Tiles, client: Any) -> None:
        array = self.array.rechunk(place.layout.grid.tile)
        _per_block(array, _Writer(place)).compute(scheduler=client or "threads")


class _Writer:
    def __init__(self, place: Tiles) -> None:
        self.place, self._token = place, uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self._token

    def __call__(self, block: Any, block_id: tuple[int, ...] = ()) -> np.ndarray:
        if np.ma.is_masked(block):
            raise InvalidArgumentError("asarray: the Dask array is masked; use da.ma.filled first")
        self.place.write(tuple(block_id or ()), np.asarray(block, self.place.dtype))
        return np.zeros((1,) * np.ndim(block), np.uint64)


class DaskEntries(_Lazy, Entries):
    """A Dask array of sparse blocks, which are fetched one at a time."""

    sparse = True

    @cached_property
    def count(self) -> int:  # type: ignore[override]
        return int(_per_block(self.array, _count_block).compute().sum())

    def batches(self, memory: int) -> Iterator[Triplets]:
        starts = [np.cumsum([0, *sizes[:-1]]) for sizes in self.array.chunks]
        step = max(1, memory // 64)
        for i, j in itertools.product(*map(range, self.array.numblocks)):
            matrix = from_user(self.array.blocks[i, j].compute(), "asarray")
            assert matrix is not None
            block = matrix.tocoo()
            for part in (slice(first, first + step) for first in range(0, block.nnz, step)):
                rows = block.row[part].astype(np.int64) + starts[0][i]
                columns = block.col[part].astype(np.int64) + starts[1][j]
                yield Triplets(rows, columns, block.data[part].astype(self.dtype))


def _count_block(block: Any) -> np.ndarray:
    return np.full((1, 1), block.nnz, np.uint64)


def dask_data(array: Any) -> Data:
    return (DaskArray if from_user(array._meta, "asarray") is None else DaskEntries)(array)
