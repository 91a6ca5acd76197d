"""Running sums, products, minima and maxima within segments, sorted or not."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from outcore.base.dtypes import widest
from outcore.base.regions import Grid, band, round_up
from outcore.graph.array.candidates import list_aligned_pieces
from outcore.graph.array.elementwise import cast, conjugate, ufunc, where
from outcore.graph.array.integers import check_wrapping
from outcore.graph.array.views import dense, transpose, unit_axes
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import store_if_cheaper
from outcore.graph.core.node import Node, Stage, node
from outcore.graph.reductions.op import INT64
from outcore.graph.segments.bucket_scan import scan_in_buckets
from outcore.graph.segments.bucket_tiles import choose_fitting
from outcore.graph.segments.ids import check_row_ids, check_segment_count
from outcore.graph.segments.line_scan import LineScanTiles, list_line_tilings
from outcore.graph.segments.op import SegmentReduce
from outcore.graph.segments.scan_rules import ScanRule, UnsortedScanRule
from outcore.graph.segments.scan_tiles import list_scan_stages
from outcore.kernels.reductions.declared import PROD, SUM, Reduction

AnyRule = TypeVar("AnyRule", bound=ScanRule)


@node
class Scan(Node):
    """The running reduction of the rows of `operand` within each run of equal ids."""

    operand: Node
    ids: Node
    reduction: Reduction
    reverse: bool
    exclusive: bool = False

    def __post_init__(self) -> None:
        self.name = f"segment_cum{self.reduction.name}"
        self.shape, self.dtype = self.operand.shape, self.operand.dtype

    def lower(self, planner: Planner) -> Node:
        if not self.size:
            return Full(self.shape, self.dtype, 0)
        if isinstance(self.ids, Full) and not self.ids.value and self.operand.is_column_major:
            x = transpose(self.operand)
            for tiling in list_line_tilings(planner, x):
                if (
                    lines := LineScanTiles(self._make_rule(ScanRule), x, *tiling)
                ).peak <= planner.memory:
                    return transpose(lines)
        stage = self._fit(planner, self.operand)
        chunks = stage.layout.grid
        stored = store_if_cheaper(planner, self.operand, min(2, chunks.counts[0]), chunks.tile)
        return stage if stored is self.operand else self._fit(planner, stored)

    def _make_rule(self, kind: type[AnyRule], segments: int = 1) -> AnyRule:
        x, name = self.operand, self.name
        arithmetic = check_wrapping(self.reduction, x, self.shape[0], self.dtype, name)
        return kind(name, arithmetic, self.dtype, self.reverse, self.exclusive, segments)

    def _fit(self, planner: Planner, x: Node) -> Stage:
        elements = planner.streaming_elements(self.size, 16)
        # Chunks of a few rows would leave as much state behind as there is data.
        rows = min(self.shape[0], 64)
        grain = (round_up(rows, x.grain[0]), *x.grain[1:])
        narrow = planner.bands(self.shape, elements, (rows, *(1,) * (self.ndim - 1)))
        tiles = dict.fromkeys([*list_aligned_pieces(planner, self.shape, elements, grain), *narrow])
        rule, grids = self._make_rule(ScanRule), (Grid.regular(self.shape, tile) for tile in tiles)
        candidates = (list_scan_stages(rule, x, self.ids, chunks) for chunks in grids)
        return choose_fitting(planner, self.name, candidates)[-1]

    def gradient(self, upstream: Node, position: int) -> Node:
        def scan_rows(
            x: Node, reduction: Reduction, reverse: bool, exclusive: bool = False
        ) -> Node:
            changes = {"reverse": reverse, "exclusive": exclusive}
            return replace(self, operand=x, reduction=reduction, **changes)  # type: ignore[arg-type]

        if self.reduction not in (SUM, PROD):
            return Node.gradient(self, upstream, position)  # type: ignore[return-value]
        if self.reduction == SUM:
            return scan_rows(upstream, SUM, not self.reverse, self.exclusive)
        # With a segment's first zero read as 1, dividing by an element takes it out of a product.
        x = cast(self.operand, widest(self.dtype))
        is_zero = ufunc(np.equal, x, 0)
        zeros_so_far = scan_rows(cast(is_zero, INT64), SUM, self.reverse)
        first_zero = ufunc(np.logical_and, is_zero, ufunc(np.equal, zeros_so_far, 1))
        lifted = where(first_zero, 1, x)

        def sum_products(values: Node) -> Node:
            products = conjugate(scan_rows(values, PROD, self.reverse, self.exclusive))
            return scan_rows(
                ufunc(np.multiply, upstream, products), SUM, not self.reverse, self.exclusive
            )

        before = where(
            ufunc(np.equal, zeros_so_far, 0), ufunc(np.divide, sum_products(x), conjugate(x)), 0
        )
        return where(first_zero, sum_products(lifted), before)


@node
class UnsortedScan(Scan):
    """The running reduction of the rows that share an id, wherever they are."""

    segments: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = f"unsorted_{self.name}"

    def lower(self, planner: Planner) -> Node:
        if not self.size:
            return Full(self.shape, self.dtype, 0)
        check_segment_count(self.name, self.segments, self.ids.size)
        rule = self._make_rule(UnsortedScanRule, self.segments)
        if not self.segments:  # Every row is dropped, and the empty reduction checks that.
            SegmentReduce(self.operand, self.ids, SUM, 0, False, self.dtype).lower(planner)
            return Full(self.shape, self.dtype, rule.dropped)
        for chunks in self._list_chunkings(planner):
            stages = list_scan_stages(rule, self.operand, self.ids, chunks)
            if max(stage.peak for stage in stages) <= planner.memory:
                return stages[-1]
        return scan_in_buckets(planner, rule, self.operand, self.ids)

    def _list_chunkings(self, planner: Planner) -> Iterator[Grid]:
        """Yield ever smaller chunks. Each leaves a table behind, so it must have more rows."""
        least = min(self.shape[0], max(2 * self.segments, planner.cap(64)))
        wanted = max(planner.streaming_elements(self.size, self.dtype.itemsize), 2 * least)
        for elements in (wanted >> halvings for halvings in range(wanted.bit_length())):
            strip = band(self.shape[1:], max(1, elements // least)) if self.ndim > 1 else ()
            strip = tuple(map(planner.cap, strip))
            rows = planner.cap(1 << max(1, elements // math.prod(strip)).bit_length() - 1)
            # Each strip reads the ids again, and often whole rows too.
            is_sliver = math.prod(strip) < planner.cap(min(64, math.prod(self.shape[1:]) // 2))
            if rows >= least // 2 and not is_sliver:
                yield Grid.regular(self.shape, (rows, *strip))

    def gradient(self, upstream: Node, position: int) -> Node:
        column = unit_axes(self.ids, (self.ids.size, *(1,) * (self.ndim - 1)))
        return where(ufunc(np.less, column, 0), 0, super().gradient(upstream, position))


def scan(reduction: Reduction, data: Node, ids: Node, reverse: bool, exclusive: bool) -> Node:
    """Return the running reduction of `data` within each segment of sorted `ids`."""
    ids = check_row_ids(f"segment_cum{reduction.name}", data, ids)
    return Scan(dense(data), ids, reduction, bool(reverse), bool(exclusive))


def unsorted_scan(
    reduction: Reduction, data: Node, ids: Node, segments: int, reverse: bool, exclusive: bool
) -> Node:
    """Return the running reduction of `data` over the rows that share an id, in row order."""
    ids = check_row_ids(f"unsorted_segment_cum{reduction.name}", data, ids)
    return UnsortedScan(dense(data), ids, reduction, bool(reverse), bool(exclusive), segments)
