"""Moving the rows of a dense matrix between the user's order and the factor's groups.

The user's rows are cut into bands. Between stages, a band's rows are sorted by group and a group's
rows by their number for the user. So what a band and a group share is one span on either side.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Coord, Grid, Region, ceil_div, whole
from outcore.graph.array.views import unit_axes
from outcore.graph.core.leaves import constant
from outcore.graph.core.lowering import Planner, TaskTooLargeError
from outcore.graph.core.node import Node, Read, Stage, Work, node
from outcore.graph.core.reader import Reader, footprint
from outcore.graph.core.records import SLAB_BYTES, RecordStage, declare_read
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout

# Sorting a band by group takes this many bytes for each of its rows.
_ROW_BYTES = 24
# With this many columns the arithmetic takes far longer than reading the factor.
_WIDEST_BATCH = 256


class Groups(NamedTuple):
    """The user's row for each of the factor's, and each group's first row, then the total."""

    permutation: np.ndarray
    starts: np.ndarray


@dataclass(frozen=True, eq=False)
class Exchange:
    """`grid` cuts the matrix into bands of rows and batches of columns."""

    grid: Grid
    counts: np.ndarray  # This is how many rows each band shares with each group.

    @cached_property
    def in_band(self) -> np.ndarray:
        return np.cumsum(self.counts, axis=1) - self.counts

    @cached_property
    def in_group(self) -> np.ndarray:
        return np.cumsum(self.counts, axis=0) - self.counts

    @property
    def batch_widths(self) -> np.ndarray:
        return np.diff(self.grid.edges(1))


def plan_exchange(
    planner: Planner, groups: Groups, columns: int, batch: int, dtype: np.dtype
) -> tuple[Exchange, Node]:
    """Return the exchange for batches of that width, and the vector of each row's group."""
    count, row_bytes = len(groups.starts) - 1, 4 * batch * dtype.itemsize + _ROW_BYTES
    owners = np.empty(len(groups.permutation), np.min_scalar_type(count))
    owners[groups.permutation] = np.repeat(np.arange(count), np.diff(groups.starts))
    height = min(planner.memory // 2, 2**27) // row_bytes
    grid = Grid.regular((len(owners), columns), (planner.cap(height), batch))
    bands = np.split(owners, grid.edges(0)[1:-1])
    counts = np.array([np.bincount(band, minlength=count) for band in bands])
    return Exchange(grid, counts), constant(owners).lower(planner)


@node
class Scatter(RecordStage):
    """Each record is a band of one batch, sorted by group."""

    operand: Node
    owners: Node
    exchange: Exchange
    name = "reorder"

    def __post_init__(self) -> None:
        sizes = np.outer(self.exchange.batch_widths, np.diff(self.exchange.grid.edges(0)))
        self.set_fields({"values": self.operand.dtype}, sizes)

    def _find_region(self, position: int) -> Region:
        return self.exchange.grid.region(divmod(position, len(self.exchange.counts))[::-1])

    def work(self, coord: Coord) -> Work:
        region = self._find_region(coord[0])
        return Work(0, [Read(self.operand, region), Read(self.owners, region[:1])])

    def working_bytes(self) -> int:
        region = whole(self.exchange.grid.tile)
        sorting = footprint(self.owners, region[:1]) + _ROW_BYTES * len(region[0])
        return footprint(self.operand, region) + self.tile_bytes + sorting

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        region = self._find_region(coord[0])
        order = np.argsort(reader.read(self.owners, region[:1]), kind="stable")
        return {"values": reader.read(self.operand, region).take(order, axis=0).reshape(-1)}


def declare_bands(bands: Node, exchange: Exchange, batch: int, size: int) -> Read:
    """Declare what `collect_from_bands` reads, which is `size` bytes."""
    count = len(exchange.counts)
    return declare_read(bands, range(batch * count, (batch + 1) * count), size)


def collect_from_bands(
    reader: Reader, bands: Node, exchange: Exchange, batch: int, group: int
) -> np.ndarray:
    """Return a group's rows of one batch, in the user's order."""
    width, parts = int(exchange.batch_widths[batch]), []
    for band in np.flatnonzero(exchange.counts[:, group]).tolist():
        start, count = exchange.in_band[band, group], exchange.counts[band, group]
        span = range(start * width, (start + count) * width)
        parts.append(reader.record(bands, batch * len(exchange.counts) + band, "values", span))
    return np.concatenate(parts)


@node
class Gather(Stage):
    """The matrix whose rows are the field "result" of the records at `positions[batch, group]`."""

    groups: RecordStage
    positions: np.ndarray
    owners: Node
    exchange: Exchange
    name = "reorder"

    def __post_init__(self) -> None:
        assert self.groups.layout.fields is not None
        self.set_layout(Layout(self.exchange.grid, self.groups.layout.fields.dtypes["result"]))

    def work(self, coord: Coord) -> Work:
        region, positions = self.layout.grid.region(coord), self.positions[coord[1]]
        span = range(positions[0], positions[-1] + 1)
        rows = declare_read(self.groups, span, self.block_bytes(region))
        return Work(0, [rows, Read(self.owners, region[:1])])

    def working_bytes(self) -> int:
        rows = range(self.layout.grid.tile[0])
        slabs = min(2 * SLAB_BYTES, self.groups.tile_bytes)
        return (
            2 * self.tile_bytes + footprint(self.owners, (rows,)) + _ROW_BYTES * len(rows) + slabs
        )

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        (band, batch), exchange, width = coord, self.exchange, out.shape[1]
        by_group = buffers.empty(out.shape, self.dtype)
        for group in np.flatnonzero(exchange.counts[band]).tolist():
            start, count = exchange.in_group[band, group], exchange.counts[band, group]
            span, to = range(start * width, (start + count) * width), exchange.in_band[band, group]
            rows = reader.record(self.groups, self.positions[batch, group], "result", span)
            by_group[to : to + count] = rows.reshape(count, width)
        owners = reader.read(self.owners, self.layout.grid.region(coord)[:1])
        out[np.argsort(owners, kind="stable")] = by_group
        return out


def chain_sweeps(
    planner: Planner,
    groups: Groups,
    operand: Node,
    sweeps: Sequence[Callable[[Node, Exchange], RecordStage]],
) -> Node:
    """Return `operand` after each of `sweeps` in turn, with its rows in the user's order again.

    A sweep has a record for each batch and group, whose "result" is that group's rows.
    """
    count = operand.shape[1]
    for batch in list_widths(planner.cap(min(count, _WIDEST_BATCH)), count):
        exchange, owners = plan_exchange(planner, groups, count, batch, operand.dtype)
        stages: list[Any] = [Scatter(operand, owners, exchange)]
        for make_sweep in sweeps:
            stages.append(make_sweep(stages[-1], exchange))
        positions = np.arange(stages[-1].size).reshape(-1, len(groups.starts) - 1)
        stages.append(Gather(stages[-1], positions, owners, exchange))
        largest = max(stages, key=lambda stage: stage.peak)
        if largest.peak <= planner.memory:
            return stages[-1]
    raise TaskTooLargeError(largest.name, largest.peak)


def list_widths(widest: int, count: int) -> Iterator[int]:
    """Yield ever narrower widths that cut `count` columns evenly."""
    while widest:
        width = ceil_div(count, ceil_div(count, widest))
        yield width
        widest = width * 2 // 3


def gather_vector(
    planner: Planner, groups: Groups, records: RecordStage, positions: np.ndarray, dtype: np.dtype
) -> Node:
    """Return the vector whose groups are the "result" of the records at `positions`."""
    exchange, owners = plan_exchange(planner, groups, 1, 1, dtype)
    return unit_axes(Gather(records, positions[None], owners, exchange), (len(groups.permutation),))
