"""A product with a dense result: one accumulator, and operands streamed past it in slabs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import scipy.sparse as sp

from outcore.base.dtypes import widen
from outcore.base.pattern import Pattern
from outcore.base.regions import Grid, Region, count_pieces, extent, index, split, volume, whole
from outcore.graph.array.views import unbroadcast
from outcore.graph.core import cost
from outcore.graph.core.fold import Fold
from outcore.graph.core.footprint import heaviest_region, split_footprint
from outcore.graph.core.lowering import SLAB_EDGE, matrix_slab
from outcore.graph.core.node import Leaf, Node, Read, Work, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound, Pieces, Reads, Slabs
from outcore.graph.linalg.matmul.rule import ProductRule, Symmetry, unwrap
from outcore.graph.linalg.matmul.terms import (
    estimate_density,
    inner_runs,
    inner_spans,
    list_occupied_rows,
)
from outcore.graph.linalg.matmul.thin import find_long_axis, measure_piece
from outcore.kernels.dense import products as dense_products
from outcore.kernels.sparse import products as sparse_products
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

# The columns of a block of `b`, and the rows of blocks of `a`. None is the transpose of that block.
Term = tuple[range, list[range | None]]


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

    def __post_init__(self) -> None:
        a, b, self.name = self.a, self.b, self.rule.name
        if self.symmetry:
            assert unwrap(a)[0] is unwrap(b)[0], "a diagonal tile reads b alone"
            assert self.grid.tile[-2] == self.grid.tile[-1], "the diagonal must not cut tiles"
        self.state_dtype = widen(a.dtype)
        self._boxes = (*a.shape[:-1], self.step), (*b.shape[:-2], self.step, b.shape[-1])
        self.compiled = self.estimated = self.rule.measured or a.sparse or b.sparse
        self._a_zeros = a.pattern if self.rule.ignores_zero_tiles(a, "a") else None
        self._b_zeros = b.pattern if self.rule.ignores_zero_tiles(b, "b") else None
        # An input's indices were checked when it was taken or stored, so the kernel trusts them.
        self._checks = any(x.sparse and not isinstance(unwrap(x)[0], Leaf) for x in (a, b))
        # Dense slabs are taken whole, except along the long axis of a thin product.
        self._pieces = list(self.grid.shape[-2:])
        if (axis := find_long_axis(a, b, self.rule)) is not None:
            self._pieces[axis] = measure_piece((a, b)[axis], axis, self.step)
        square = min(self.grid.tile[-2:]) >= SLAB_EDGE
        slab = matrix_slab(len(self.grid.shape)) if square else None
        self.set_layout(Layout(self.grid, a.dtype, pattern=self._find_pattern(), slab=slab))

    def _find_pattern(self) -> Pattern | None:
        grid, (rows, columns) = self.grid.select((-2, -1)), self.grid.counts[-2:]
        known = [zeros for zeros in (self._a_zeros, self._b_zeros and self._b_zeros.T) if zeros]
        if rows * columns <= 1 or not self.a.shape[-1] or not (known or self.symmetry):
            return None
        inner = tuple(sorted({0, *(start for zeros in known for start in zeros.grid.starts[1])}))

        def find_occupied(zeros: Pattern | None, axis: int) -> sp.csr_array:
            side = Grid((grid.shape[axis], self.a.shape[-1]), (grid.starts[axis], inner))
            return zeros.regrid(side).counts if zeros else sp.csr_array(np.ones(side.counts))

        occupied = (
            find_occupied(self._a_zeros, 0) @ find_occupied(self._b_zeros and self._b_zeros.T, 1).T
        )
        return Pattern.filled(grid, sp.tril(occupied) if self.symmetry else occupied)

    def _locate_left(self, region: Region, rows: range, inner: range) -> Region:
        return (*unbroadcast(region[:-2], self.a.shape[:-2]), rows, inner)

    def _locate_right(self, region: Region, inner: range, columns: range) -> Region:
        return (*unbroadcast(region[:-2], self.b.shape[:-2]), inner, columns)

    def _is_diagonal(self, region: Region) -> bool:
        return self.symmetry is not None and region[-2] == region[-1]

    def spans(self, region: Region) -> Sequence[range]:
        return inner_spans(self._a_zeros, self._b_zeros, region, self.enclose(region))

    def enclose(self, region: Region) -> range:
        return range(self.a.shape[-1])

    def _list_runs(self, region: Region, span: range) -> list[range]:
        """List the parts of `span` that the planner costs. A triangle has far more spans."""
        list_parts = inner_spans if self.a.sparse or self.b.sparse else inner_runs
        return list_parts(self._a_zeros, self._b_zeros, region, span)

    def _list_slabs(self, region: Region, span: range) -> Iterator[range]:
        spans = inner_spans(self._a_zeros, self._b_zeros, region, span)
        return (inner for each in spans for inner in split(each, self.step))

    def _list_terms(self, region: Region, inner: range) -> Iterator[Term]:
        """Yield each block of `b` in `inner`, with the blocks of `a` that it meets."""
        lefts = list_occupied_rows(self.a, region[-2], inner)
        rights = list_occupied_rows(self.b, region[-1], inner, transposed=True)
        lefts, rights = (
            [piece for span in spans for piece in split(span, size)]
            for spans, size in zip((lefts, rights), self._pieces, strict=True)
        )
        is_diagonal = self._is_diagonal(region)
        for columns in rights:
            lower = (None if r == columns else r for r in lefts if r.stop > columns.start)
            yield columns, [*(lower if is_diagonal else lefts)]

    def _list_reads(self, region: Region, inner: range) -> Iterator[Read | Pieces]:
        """Yield what a tile reads for `inner`, which is a whole run or one slab of it."""
        for columns, lefts in self._list_terms(region, inner):
            yield self._declare(self.b, self._locate_right(region, inner, columns), -2)
            for rows in filter(None, lefts):
                yield self._declare(self.a, self._locate_left(region, rows, inner), -1)

    def _declare(self, operand: Node, part: Region, axis: int) -> Read | Pieces:
        if not operand.sparse:
            return Pieces(operand, part, self._boxes[axis == -2])
        # Stored rows are read whole, for each slab that cuts across them.
        slabs = count_pieces(part[axis], self.step)
        return Read(operand, part, slabs if operand.grain[axis] > 1 else 1)

    def _find_partner_of_zeros(self, region: Region, inner: range) -> Read | None:
        """If one dense slab is known to be zero, return the other, which counts unless finite."""
        if self.a.sparse or self.b.sparse or not (self.a.pattern or self.b.pattern):
            return None
        reads = [Read(*read[:2]) for read in self._list_reads(region, inner)]
        for (operand, part, _), partner in zip(reads[::-1], reads, strict=True):
            if operand.pattern is not None and operand.pattern.misses(part):
                return partner
        return None

    def span_reads(self, region: Region, span: range) -> Reads:
        def list_reads(inner: range) -> Iterable[Read | Pieces | Bound]:
            reads = self._list_reads(region, inner)
            if (partner := self._find_partner_of_zeros(region, inner)) is None:
                return reads
            return [partner._replace(times=0), *(Bound(*read[:2]) for read in reads)]

        if not (self._a_zeros or self._b_zeros):
            return [Slabs(list_reads, span, self.step)]
        cut = partial(self._list_slabs, region)
        return [Slabs(list_reads, run, cut) for run in self._list_runs(region, span)]

    def span_work(self, region: Region, span: range) -> Work:
        works = [self._estimate_run(region, run) for run in self._list_runs(region, span)]
        return Work(sum(work.flops for work in works), works[0].slowness if works else 1)

    def _estimate_run(self, region: Region, span: range) -> Work:
        left = self._locate_left(region, region[-2], span)
        right = self._locate_right(region, span, region[-1])
        flops = 2.0 * volume(region) * len(span) * (4 if self.dtype.kind == "c" else 1)
        density = estimate_density(self.a, left) * estimate_density(self.b, right)
        slowness: float = (1, 2, cost.SPARSE_TERM)[self.a.sparse + self.b.sparse]
        if self.a.sparse != self.b.sparse:  # Each entry has a cost that few vectors do not repay.
            vectors = len(region[-1 if self.a.sparse else -2])
            slowness = max(slowness, cost.SPARSE_TERM / vectors)
        if self.dtype.kind in "fc":  # The kernel turns to BLAS where that is quicker.
            slowness = min(slowness, 1.25 / density)
        return Work(flops * density / (2 if self._is_diagonal(region) else 1), slowness)

    def _list_largest_slabs(self) -> list[tuple[Node, Region]]:
        # No slab reaches across two tiles of a sparse operand.
        widths = [z.grid.tile[axis] for z, axis in ((self._a_zeros, 1), (self._b_zeros, 0)) if z]
        tile, depth = whole(self.grid.tile), range(min(self.step, self.a.shape[-1], *widths))
        rows, columns = (span[:size] for span, size in zip(tile[-2:], self._pieces, strict=True))
        parts = self._locate_left(tile, rows, depth), self._locate_right(tile, depth, columns)
        return [
            (operand, heaviest_region(operand, extent(part)) if operand.sparse else part)
            for operand, part in zip((self.a, self.b), parts, strict=True)
        ]

    def _count_slab_bytes(self, slabs: list[tuple[Node, Region]]) -> list[int]:
        """Bound the size of each slab once it has the dtype of the state."""
        growth = self.state_dtype.itemsize // self.dtype.itemsize
        return [operand.block_bytes(part) * growth for operand, part in slabs]

    def working_bytes(self) -> int:
        slabs = self._list_largest_slabs()
        footprints = [split_footprint(*slab) for slab in slabs]
        blocks = self._count_slab_bytes(slabs)
        if self.symmetry and self.grid.counts[-1] == 1 and not self.b.sparse:
            del footprints[0]  # The only tile is on the diagonal, and reads `b` alone.
        held, reading = sum(kept for kept, _ in footprints), max(freed for _, freed in footprints)
        if self.compiled:
            vectors = self.grid.tile[-1 if self.a.sparse else -2]
            thin = self.a.sparse != self.b.sparse and sparse_products.is_thin(vectors, self.dtype)
            scratch = sparse_products.working_bytes(
                blocks[0], blocks[1], self.state_bytes, self.kernel, thin
            )
        else:
            scratch = dense_products.working_bytes(self.grid.tile, self.state_dtype, sum(blocks))
        # A sparse kernel frees its buffers before the next read, but BLAS keeps its own.
        held += max(reading, scratch) if self.a.sparse or self.b.sparse else reading + scratch
        if self.state_dtype != self.dtype:
            held += self.state_bytes + sum(blocks)
        return held + (blocks[0] if self.symmetry == "hermitian" else 0)

    def state_over(
        self, region: Region, span: range, reader: Reader, out: np.ndarray | None
    ) -> np.ndarray:
        # The kernel for sparse times dense can overwrite rows, which saves zeroing them first.
        is_unset = np.zeros(len(region[-2]), bool)
        if self.a.sparse and not self.b.sparse and self.planes == 1 and out is not None:
            state, is_unset = out[None], ~is_unset
        else:
            state = self.start(extent(region), out)
        self._add_slabs(state, region, span, reader, is_unset)
        state[..., is_unset, :] = 0
        return state

    def absorb(self, state: np.ndarray, region: Region, span: range, reader: Reader) -> None:
        self._add_slabs(state, region, span, reader, np.zeros(len(region[-2]), bool))

    def _add_slabs(
        self, state: np.ndarray, region: Region, span: range, reader: Reader, is_unset: np.ndarray
    ) -> None:
        for inner in self._list_slabs(region, span):
            if self._find_partner_of_zeros(region, inner) is None:
                blocks = reader
            elif np.isfinite(next(reader)).all():
                continue
            else:
                blocks = reader.stream(Read(*read[:2]) for read in self._list_reads(region, inner))
            for term in self._list_terms(region, inner):
                self._add_term(state, region, term, blocks, is_unset)

    def _add_term(
        self, state: np.ndarray, region: Region, term: Term, reader: Reader, is_unset: np.ndarray
    ) -> None:
        (columns, lefts), right = term, next(reader).astype(self.state_dtype, copy=False)
        for rows in lefts:
            if rows:
                left = next(reader).astype(self.state_dtype, copy=False)
            else:
                left = right.T if self.b.sparse else right.mT
                left = left.conj() if self.symmetry == "hermitian" else left
            unset = is_unset[index((rows or columns,), region[-2:-1])]
            target = state[:, *index((*region[:-2], rows or columns, columns), region)]
            self._add(target, left, right, lower=not rows, overwrite=bool(unset[0]))
            unset[...] = False
            del left  # Otherwise two slabs would be held while the next is read.

    def _add(self, state: np.ndarray, a: Block, b: Block, lower: bool, overwrite: bool) -> None:
        total = state[0]
        if self.a.sparse or self.b.sparse:
            sparse_products.add_sparse_product(
                total,
                a,
                b,
                lower=lower,
                overwrite=overwrite,
                checks=self._checks,
                kernel=self.kernel,
            )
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

    def finish(self, state: np.ndarray, region: Region, out: np.ndarray) -> None:
        super().finish(state, region, out)
        if self._is_diagonal(region):
            dense_products.mirror_lower(out, self.symmetry == "hermitian")
