"""Reading the triangle that an op does not use, to make sure that it does not count."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from outcore.base.pattern import Pattern
from outcore.base.regions import Coord, Grid, Region, Shape, split, whole
from outcore.graph.array.views import Needs, undo_dense
from outcore.graph.core.footprint import footprint, tile_footprint
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import choose_streaming_stage
from outcore.graph.core.node import Fused, Node, Stage, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound
from outcore.graph.linalg.checks import blocks as triangles
from outcore.graph.linalg.checks.blocks import Findings, Form, has_entries_above
from outcore.graph.linalg.whole import Whole
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

_EDGES = (512, 256, 128, 64, 32)
_MOST_TASKS = 64
# A sample is the rows and columns of this many runs of this length, spread over the matrix.
_SAMPLED_RUNS, _SAMPLED_EDGE = 8, 32


@node
class TriangleScan(Stage):
    """A tile holds the `Findings` in one strip of rows, and raises if they rule out the `form`."""

    matrix: Node
    op: str
    form: Form
    batch_tile: Shape
    edge: int
    is_sampled: bool = False
    name = "check_triangles"
    exhaustive = estimated = True

    def __post_init__(self) -> None:
        shape = (*self.matrix.shape[:-2], len(self.strips), len(Findings()))
        grid = Grid.regular(shape, (*self.batch_tile, 1, shape[-1]))
        self.set_layout(Layout(grid, np.dtype(np.int64)))
        self.tiles_per_task = max(1, math.prod(grid.counts) // _MOST_TASKS)
        self._compares = self.form.startswith("hermitian")

    @cached_property
    def strips(self) -> list[range]:
        if self.matrix.sparse and (pattern := self.matrix.pattern):
            return [pattern.grid.span(0, i) for i in range(pattern.grid.counts[0])]
        strips = split(range(self.matrix.shape[-1]), self.edge)
        if self.is_sampled:
            chosen = np.linspace(0, len(strips) - 1, min(len(strips), _SAMPLED_RUNS))
            return [strips[round(at)] for at in chosen]
        return strips

    @cached_property
    def _pattern(self) -> Pattern | None:
        pattern = None if self.is_sampled else self.matrix.pattern
        return pattern + pattern.T if pattern and self._compares else pattern

    def _list_columns(self, i: int) -> list[range]:
        """List the blocks of strip `i` that may hold entries, or whose mirror images may."""
        if (pattern := self._pattern) is None:
            return self.strips
        if self.matrix.sparse:
            return [pattern.grid.span(1, j) for j in pattern.row(i)]
        parts = (p for run in pattern.list_runs(self.strips[i]) for p in split(run, self.edge))
        return [self.strips[j] for j in dict.fromkeys(part.start // self.edge for part in parts)]

    def _list_above(self, i: int) -> list[range]:
        return [columns for columns in self._list_columns(i) if columns.stop > self.strips[i].start]

    def _list_below(self, i: int) -> list[range]:
        return [columns for columns in self._list_columns(i) if columns.start < self.strips[i].stop]

    def reads(self, coord: Coord) -> list[Bound]:
        batch, i, x = self.layout.grid.region(coord)[:-2], coord[-2], self.matrix
        rows, everything = self.strips[i], range(x.shape[-1])
        is_full = self._pattern is None and not self.is_sampled
        spans = [everything[rows.start :]] if is_full else self._list_above(i)
        # The search ends at the first finding, and the rest is read only if that calls for it.
        reads = [Bound(x, (*batch, rows, columns)) for columns in spans]
        if self._compares:
            reads += [Bound(x, (*batch, columns, rows)) for columns in spans]
            reads += [Bound(x, (*batch, columns, columns), 0) for columns in (rows, *spans)]
        elif self.form == "triangular":
            spans = [everything[: rows.stop]] if is_full else self._list_below(i)
            reads += [Bound(x, (*batch, rows, columns), 0) for columns in spans]
        return reads

    def working_bytes(self) -> int:
        if self.matrix.sparse:
            return tile_footprint(self.matrix, 4)
        block = whole((*self.batch_tile, *(len(self.strips[0]),) * 2))
        blocks = 3 if self._compares else 1
        return blocks * (footprint(self.matrix, block) + self.matrix.block_bytes(block))

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        batch, i = self.layout.grid.region(coord)[:-2], coord[-2]
        found = self._inspect_above(reader, batch, i)
        if self.form == "triangular":
            found = found._replace(below=self._has_entries_below(reader, batch, i))
        triangles.enforce(self.op, self.form, found, self.matrix.shape[-1])
        out[...] = found
        return out

    def refuse_upper_only(self, reader: Reader, batch: Region) -> None:
        """Raise if a matrix has all its entries above the diagonal. One below ends the search."""
        strips = range(len(self.strips))
        if any(self._has_entries_below(reader, batch, i) for i in strips):
            return
        if any(all(self._inspect_above(reader, batch, i)[1:]) for i in strips):
            raise triangles.describe_upper_only()

    def _has_entries_below(self, reader: Reader, batch: Region, i: int) -> bool:
        """Whether strip `i` has an entry below the diagonal, where the search starts."""
        rows = self.strips[i]
        for columns in reversed(self._list_below(i)):
            block = reader.read(self.matrix, (*batch, rows, columns))
            flipped = block.T if self.matrix.sparse else block.mT
            if has_entries_above(flipped, columns.start - rows.start).any():
                return True
            del block, flipped
        return False

    def _inspect_above(self, reader: Reader, batch: Region, i: int) -> Findings:
        """Return what strip `i` shows from the diagonal to the right."""
        rows, above, mismatch = self.strips[i], False, 0
        for columns in self._list_above(i):
            block = reader.read(self.matrix, (*batch, rows, columns))
            above = above or bool(has_entries_above(block, rows.start - columns.start).any())
            if self._compares and rows == columns:
                tolerance = triangles.choose_tolerance(self.form, block.dtype)
                above |= triangles.has_complex_diagonal(block.diagonal(0, -2, -1), tolerance)
            if self._compares and not mismatch:
                mismatch = self._compare(reader, (*batch, rows, columns), block)
            if above and (mismatch or not self._compares):
                break
            del block
        return Findings(False, above, mismatch)

    def _compare(self, reader: Reader, region: Region, block: np.ndarray) -> int:
        *batch, rows, columns = region

        def read(down: range, across: range) -> np.ndarray:
            is_held = (down, across) == (rows, columns)
            return block if is_held else reader.read(self.matrix, (*batch, down, across))

        mirror = read(columns, rows).mT.conj()
        if (block == mirror).all():
            return 0
        diagonals = [read(span, span).diagonal(0, -2, -1).copy() for span in (rows, columns)]
        tolerance = triangles.choose_tolerance(self.form, block.dtype)
        place = triangles.find_mismatch(block, mirror, diagonals, tolerance)
        return 1 + rows[place[0]] * self.matrix.shape[-1] + columns[place[1]] if place else 0


def scan_triangles(
    planner: Planner, matrix: Node, op: str, form: Form, is_sampled: bool = False
) -> Stage:
    """Return a stage that raises unless a lowered `matrix`, or a sample of it, has that `form`."""
    size, batch = matrix.shape[-1], matrix.shape[:-2]

    def candidates(x: Node) -> Iterator[TriangleScan]:
        for edge in (_SAMPLED_EDGE,) if is_sampled else _EDGES:
            box = next(planner.bands(batch, max(1, edge**2 // min(size, edge) ** 2)))
            yield TriangleScan(x, op, form, box, planner.cap(edge), is_sampled)

    def passes(stage: TriangleScan) -> list[tuple[float, Shape]]:
        return [(0 if is_sampled else 1, (*stage.batch_tile, stage.edge, stage.edge))]

    x = matrix if form.startswith("hermitian") else undo_dense(matrix)
    scan = choose_streaming_stage(planner, candidates, [x], passes)
    if form in ("lower", "hermitian") or scan.tile_count == 1:
        return scan
    # These forms are ruled out by two findings, which may come from different strips.
    options = ("op", op), ("form", form), ("size", size)
    verdict = Whole(scan.name, _enforce_merged, (scan,), (), scan.dtype, options, copies=1)
    return verdict.lower(planner)  # type: ignore[return-value]


def _enforce_merged(findings: np.ndarray, *, op: str, form: Form, size: int) -> np.ndarray:
    merged = findings.reshape(-1, findings.shape[-1]).max(axis=0)
    triangles.enforce(op, form, Findings(*merged.tolist()), size)
    return np.zeros((), findings.dtype)


@node
class Checked(Fused):
    """`operand`, which is not read until the stage `check` has passed."""

    operand: Node
    check: Node
    name = "check_triangles"
    cost = 1.0

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.operand.shape, self.operand.dtype

    def needs(self, region: Region) -> Needs:
        return [(self.operand, region), (self.check, whole(self.check.shape))]

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        return blocks[0]
