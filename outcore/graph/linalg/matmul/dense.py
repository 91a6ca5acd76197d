"""A product with a dense result: one accumulator, and operands streamed past it in slabs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from outcore.base.dtypes import widen
from outcore.base.pattern import Pattern
from outcore.base.regions import (
    Grid,
    Region,
    Shape,
    count_pieces,
    extent,
    index,
    meet,
    split,
    volume,
    whole,
)
from outcore.graph.array.views import unbroadcast
from outcore.graph.core import cost
from outcore.graph.core.fold import Fold
from outcore.graph.core.footprint import heaviest_region, split_footprint
from outcore.graph.core.lowering import SLAB_EDGE, matrix_slab
from outcore.graph.core.node import Node, Read, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.traffic import count_refetches
from outcore.graph.linalg.matmul.rule import ProductRule, Symmetry, unwrap
from outcore.kernels.dense import products as dense_products
from outcore.kernels.sparse import products as sparse_products
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


def inner_spans(a: Pattern | None, b: Pattern | None, region: Region, size: int) -> list[range]:
    """The inner ranges, each within one tile of each pattern, where neither operand is empty."""
    sides = []
    for pattern, outer in ((a, region[-2]), (b and b.T, region[-1])):
        if pattern is not None:
            positions = sorted({k for _, k in pattern.occupied((outer, range(size)))})
            sides.append([pattern.grid.span(1, k) for k in positions])
    spans = [range(size)] if size else []
    for side in sides:
        spans = _intersect(spans, side)
    return spans


def _intersect(a: list[range], b: list[range]) -> list[range]:
    shared, i, j = [], 0, 0
    while i < len(a) and j < len(b):
        if both := meet(a[i], b[j]):
            shared.append(both)
        i, j = (i + 1, j) if a[i].stop <= b[j].stop else (i, j + 1)
    return shared


def occupied_rows(x: Node, rows: range, inner: range, transposed: bool = False) -> list[range]:
    """`rows`, cut so that each part of a sparse operand lies in one of its non-empty tiles."""
    if not x.sparse or x.pattern is None:
        return [rows]
    pattern = x.pattern.T if transposed else x.pattern
    return [meet(rows, pattern.grid.span(0, i)) for i, _ in pattern.occupied((rows, inner))]


@node
class ProductTiles(Fold):
    """The tiles of `a @ b`.

    With a `symmetry`, both operands are views of one node, and only the tiles on and below the
    diagonal are made.
    """

    a: Node
    b: Node
    rule: ProductRule
    grid: Grid
    step: int
    symmetry: Symmetry | None
    kernel: str
    planes = 1

    def __post_init__(self) -> None:
        a, b, self.name = self.a, self.b, self.rule.name
        if self.symmetry:
            assert unwrap(a)[0] is unwrap(b)[0], "a diagonal tile reads b alone"
            assert self.grid.tile[-2] == self.grid.tile[-1], "the diagonal must not cut tiles"
        self.state_dtype = widen(a.dtype)
        self._passes: dict[tuple[int, Shape], float] = {}  # Tiles of one shape read alike.
        self.compiled = self.estimated = self.rule.measured or a.sparse or b.sparse
        self._a_zeros = a.pattern if self.rule.ignores_zero_tiles(a, "a") else None
        self._b_zeros = b.pattern if self.rule.ignores_zero_tiles(b, "b") else None
        square = min(self.grid.tile[-2:]) >= SLAB_EDGE
        slab = matrix_slab(len(self.grid.shape)) if square else None
        self.set_layout(Layout(self.grid, a.dtype, pattern=self._result_pattern(), slab=slab))

    def _result_pattern(self) -> Pattern | None:
        grid, (rows, columns) = self.grid.select((-2, -1)), self.grid.counts[-2:]
        known = [zeros for zeros in (self._a_zeros, self._b_zeros and self._b_zeros.T) if zeros]
        if rows * columns <= 1 or not self.a.shape[-1] or not (known or self.symmetry):
            return None
        inner = tuple(sorted({0, *(start for zeros in known for start in zeros.grid.starts[1])}))

        def occupancy(zeros: Pattern | None, axis: int) -> sp.csr_array:
            side = Grid((grid.shape[axis], self.a.shape[-1]), (grid.starts[axis], inner))
            return zeros.regrid(side).counts if zeros else sp.csr_array(np.ones(side.counts))

        occupied = occupancy(self._a_zeros, 0) @ occupancy(self._b_zeros and self._b_zeros.T, 1).T
        return Pattern.filled(grid, sp.tril(occupied) if self.symmetry else occupied)

    def _left(self, region: Region, rows: range, inner: range) -> Region:
        return (*unbroadcast(region[:-2], self.a.shape[:-2]), rows, inner)

    def _right(self, region: Region, inner: range, columns: range) -> Region:
        return (*unbroadcast(region[:-2], self.b.shape[:-2]), inner, columns)

    def _is_diagonal(self, region: Region) -> bool:
        return self.symmetry is not None and region[-2] == region[-1]

    def spans(self, region: Region) -> Sequence[range]:
        return inner_spans(self._a_zeros, self._b_zeros, region, self.a.shape[-1])

    def span_work(self, region: Region, span: range) -> Work:
        left, right = self._left(region, region[-2], span), self._right(region, span, region[-1])
        flops = 2.0 * volume(region) * len(span) * (4 if self.dtype.kind == "c" else 1)
        for operand, part in ((self.a, left), (self.b, right)):
            if operand.sparse and operand.pattern is not None:
                flops *= operand.pattern.bound(part) / volume(part)
        times = [self._count_passes(self.a, left, -1), self._count_passes(self.b, right, -2)]
        # The slab of `a` is read again for each stored tile of a sparse `b`.
        blocks: float = len(occupied_rows(self.b, region[-1], span, transposed=True))
        if self._is_diagonal(region):
            # A block on the diagonal is the product of a slab of `b` with itself.
            flops, blocks = flops / 2, (blocks - 1) / 2
        reads = [Read(self.a, left, times[0] * blocks), Read(self.b, right, times[1])]
        return Work(flops, [read for read in reads if read.times > 0], self._slowness)

    def _count_passes(self, operand: Node, part: Region, axis: int) -> float:
        """Return the factor by which reading `part` slab by slab raises what is fetched."""
        slabs = count_pieces(part[axis], self.step)
        if operand.sparse:  # Stored rows are read whole, for each slab that cuts across them.
            return slabs if operand.grain[axis] > 1 else 1
        if slabs < 2:
            return 1
        if (key := (axis, extent(part))) not in self._passes:
            box = [*operand.shape]
            box[axis] = self.step
            self._passes[key] = count_refetches(operand, part, tuple(box))
        return self._passes[key]

    @property
    def _slowness(self) -> float:
        return (1, 2, cost.SPARSE_TERM)[self.a.sparse + self.b.sparse]

    def working_bytes(self) -> int:
        # No slab reaches across two tiles of a sparse operand.
        widths = [z.grid.tile[axis] for z, axis in ((self._a_zeros, 1), (self._b_zeros, 0)) if z]
        tile, depth = whole(self.grid.tile), range(min(self.step, self.a.shape[-1], *widths))
        parts = self._left(tile, tile[-2], depth), self._right(tile, depth, tile[-1])
        footprints, blocks = [], []
        for operand, part in zip((self.a, self.b), parts, strict=True):
            part = heaviest_region(operand, extent(part)) if operand.sparse else part
            footprints.append(split_footprint(operand, part))
            blocks.append(
                operand.block_bytes(part) * self.state_dtype.itemsize // self.dtype.itemsize
            )
        if self.symmetry and self.grid.counts[-1] == 1 and not self.b.sparse:
            del footprints[0]  # The only tile is on the diagonal, and reads `b` alone.
        held, reading = sum(kept for kept, _ in footprints), max(freed for _, freed in footprints)
        if self.compiled:
            scratch = sparse_products.working_bytes(
                blocks[0], blocks[1], self.state_bytes, self.kernel
            )
        else:
            scratch = dense_products.working_bytes(self.grid.tile, self.state_dtype, sum(blocks))
        # A sparse kernel frees its buffers before the next read, but BLAS keeps its own.
        held += max(reading, scratch) if self.a.sparse or self.b.sparse else reading + scratch
        if self.state_dtype != self.dtype:
            held += self.state_bytes + sum(blocks)
        return held + (blocks[0] if self.symmetry == "hermitian" else 0)

    def start(self, shape: Shape, out: np.ndarray | None) -> np.ndarray:
        if out is None or out.dtype != self.state_dtype:
            return np.zeros((1, *shape), self.state_dtype)
        out[...] = 0
        return out[None]

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        for inner in split(span, self.step):
            if not self._is_negligible(region, inner, reader):
                self._absorb_slabs(state[0], region, inner, reader)

    def _is_negligible(self, region: Region, inner: range, reader: Reader) -> bool:
        """Whether one dense slab is known to be zero and the other turns out finite."""
        if self.a.sparse or self.b.sparse:
            return False
        left = self.a, self._left(region, region[-2], inner)
        right = self.b, self._right(region, inner, region[-1])
        for (operand, part), partner in ((left, right), (right, left)):
            if operand.pattern is not None and operand.pattern.misses(part):
                return bool(np.isfinite(reader.read(*partner)).all())
        return False

    def _absorb_slabs(
        self, total: np.ndarray, region: Region, inner: range, reader: Reader
    ) -> None:
        def slab(operand: Node, part: Region) -> Block:
            return reader.read(operand, part).astype(self.state_dtype, copy=False)

        all_rows = occupied_rows(self.a, region[-2], inner)
        for columns in occupied_rows(self.b, region[-1], inner, transposed=True):
            right = slab(self.b, self._right(region, inner, columns))
            for rows in all_rows:
                target = total[index((*region[:-2], rows, columns), region)]
                if self._is_diagonal(region) and rows == columns:
                    left = right.T if self.b.sparse else right.mT
                    self._add(
                        target, left.conj() if self.symmetry == "hermitian" else left, right, True
                    )
                elif not self._is_diagonal(region) or rows.stop > columns.start:
                    self._add(target, slab(self.a, self._left(region, rows, inner)), right, False)
            del right  # Otherwise two slabs would be held while the next is read.

    def _add(self, total: np.ndarray, a: Block, b: Block, lower: bool) -> None:
        if self.a.sparse or self.b.sparse:
            sparse_products.add_sparse_product(total, a, b, lower=lower, kernel=self.kernel)
        elif self.rule.measured:
            skipped = self.rule.skips_zeros_of
            batch = total.shape[:-2]
            a, b = (np.broadcast_to(x, batch + x.shape[-2:]) if batch else x for x in (a, b))
            for at in np.ndindex(batch):
                sparse_products.add_measured_product(
                    total[at], a[at], b[at], skip_zeros_of=skipped, kernel=self.kernel
                )
        else:
            dense_products.add_product(total, a, b, self.symmetry if lower else None)

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        state += other

    def finish(self, state: np.ndarray, region: Region, out: np.ndarray) -> None:
        if not np.may_share_memory(state, out):
            out[...] = state[0]
        if self._is_diagonal(region):
            dense_products.mirror_lower(out, self.symmetry == "hermitian")
