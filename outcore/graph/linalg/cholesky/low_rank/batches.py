"""Sweeping one batch of columns with a low-rank factor.

A thin tile alone has too few flops to repay a pass over the rows that it changes. So a sweep
changes a few tiles of the vectors at a time, and stacks the tiles that have one source or target.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Shape, split
from outcore.graph.core.node import node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import FieldRead, get_fields
from outcore.graph.linalg.cholesky.batches import SweepBatches
from outcore.graph.linalg.cholesky.low_rank.records import (
    TileReader,
    count_reading_bytes,
    find_structure,
)
from outcore.kernels.dense import blas, triangular
from outcore.kernels.dense.products import packing_bytes

_TARGETS = 8  # A sweep changes this many tiles of the vectors at a time.
_STACKED_RANK = 120  # A tile of over half this rank repays a pass by itself.


class _Stacks:
    """Updates of `parts` by thin tiles, which wait until they make up one larger product.

    A tile is `outer`ᵀ `inner`. Tiles from one source share the product with their `inner`s, and
    tiles for one target share that with their `outer`s.
    """

    def __init__(self, parts: Sequence[np.ndarray], rank: int, sign: int, adjoint: bool) -> None:
        (edge, width), dtype = max(each.shape for each in parts), parts[0].dtype
        self._parts, self._rank, self._sign = parts, rank, sign
        count = min(_TARGETS, len(parts))
        # Each stack has the memory order of its factors, so that filling it transposes nothing.
        self._inners = _allocate((2 * rank, edge), dtype, by_column=not adjoint)
        self._outers = _allocate((count, rank, edge), dtype, by_column=adjoint)
        self._weights = buffers.empty((count, rank, width), dtype)
        self._filled = [0] * len(parts)  # Each target has this many rows in its stack.
        self._source, self._waiting = 0, list[np.ndarray]()  # These weights are not yet known.

    def add(self, target: int, source: int, outer: np.ndarray, inner: np.ndarray) -> None:
        """Add the product of a tile and one part to another part, now or later."""
        if 2 * (rank := len(inner)) > self._rank:
            blas.gemm(self._parts[target], outer.T, self._multiply(inner, source), self._sign)
            return
        if self._filled[target] + rank > self._rank:
            self.finish(target)
        if source != self._source or sum(map(len, self._waiting)) + rank > len(self._inners):
            self._weigh()
        first, at = sum(map(len, self._waiting)), self._filled[target]
        self._inners[first : first + rank, : inner.shape[1]] = inner
        self._outers[target % _TARGETS, at : at + rank, : outer.shape[1]] = outer
        self._waiting.append(self._weights[target % _TARGETS, at : at + rank])
        self._source, self._filled[target] = source, at + rank

    def finish(self, target: int) -> None:
        """Make the updates that change this part, and those that depend on its present values."""
        self._weigh()
        part, stack = self._parts[target], (target % _TARGETS, slice(self._filled[target]))
        blas.gemm(part, self._outers[stack][:, : len(part)].T, self._weights[stack], self._sign)
        self._filled[target] = 0

    def _multiply(self, inner: np.ndarray, source: int) -> np.ndarray:
        part = self._parts[source]
        return np.matmul(inner, part, out=buffers.empty((len(inner), part.shape[1]), part.dtype))

    def _weigh(self) -> None:
        inners = self._inners[: sum(map(len, self._waiting)), : len(self._parts[self._source])]
        weights = self._multiply(inners, self._source)
        for each in self._waiting:
            each[...], weights = weights[: len(each)], weights[len(each) :]
        self._waiting.clear()


@node
class LowRankBatches(SweepBatches):
    """Batches that are swept with a low-rank factor."""

    estimated = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tiling = find_structure(self.factor)[0]

    def list_diagonal_records(self) -> Sequence[int]:
        return self._tiling.diagonal_records.tolist()

    def _list_steps(self, adjoint: bool) -> Iterator[tuple[int, int]]:
        """Yield each tile's target and source. A product takes a solve's steps backward."""
        count, step, turn = self._tiling.count, -1 if adjoint else 1, 1 if self.solves else -1
        for band in split(range(count), _TARGETS)[:: step * turn]:
            sources = range(band.start, count)[::-1] if adjoint else range(band.stop)
            steps = [(i, j) for j in sources for i in band[::step] if step * (i - j) >= 0]
            yield from steps[::turn]

    def list_sweep_reads(self, adjoint: bool) -> Iterable[FieldRead]:
        for step in self._list_steps(adjoint):
            i, j = max(step), min(step)
            yield from self._tiling.list_reads(self.factor, i, j, self.solves and adjoint)

    def count_entries(self) -> float:
        return get_fields(self.factor).likely_bytes.sum() / self.factor.dtype.itemsize

    @property
    def _stacked_rank(self) -> int:
        return min(_STACKED_RANK, self._tiling.most_rank)

    def count_sweeping_bytes(self) -> int:
        tiling, itemsize = self._tiling, self.dtype.itemsize
        stacks = (_TARGETS + 2) * self._stacked_rank * (tiling.edge + self.width) * itemsize
        rows = tiling.edge * self.width * itemsize
        reading = count_reading_bytes(self.factor, tiling, self.dtype)
        return reading + stacks + rows // (3 if self.solves else 1) + packing_bytes(rows)

    def sweep(self, x: np.ndarray, reader: Reader, adjoint: bool) -> None:
        tiling, sign = self._tiling, -1 if self.solves else 1
        tiles, parts = TileReader(reader, tiling, self.factor), np.split(x, tiling.starts[1:-1])
        stacks, band = _Stacks(parts, self._stacked_rank, sign, adjoint), range(0)
        for target, source in self._list_steps(adjoint):
            if target not in band:
                for each in band:
                    stacks.finish(each)
                band = range(tiling.count)[target - target % _TARGETS :][:_TARGETS]
            i, j = max(target, source), min(target, source)
            if i == j:
                stacks.finish(i)
                self._apply_diagonal(tiles, parts[i], i, adjoint)
            elif (thin := tiles.read_thin(i, j)) is None:
                tiles.add_dense_product(parts[target], i, j, parts[source], adjoint, sign)
            elif adjoint:
                stacks.add(target, source, thin.weights.T, thin.rows)
            else:
                stacks.add(target, source, _conjugate(thin.rows), _conjugate(thin.weights).T)
            thin = None
        for each in band:
            stacks.finish(each)

    def _apply_diagonal(self, tiles: TileReader, part: np.ndarray, i: int, adjoint: bool) -> None:
        if self.solves:
            tiles.divide(part, i, adjoint)
        else:
            given, part[...] = part.copy(), 0
            tiles.add_product(part, i, i, given, adjoint, 1)


def _allocate(shape: Shape, dtype: np.dtype, by_column: bool) -> np.ndarray:
    if by_column:
        return buffers.empty((*shape[:-2], shape[-1], shape[-2]), dtype).mT
    return buffers.empty(shape, dtype)


def _conjugate(x: np.ndarray) -> np.ndarray:
    return triangular.adjoint(x).T
