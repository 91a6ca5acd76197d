"""Moving the rows of a dense matrix between the user's order and the factor's groups.

It is an exchange whose buckets are the groups. A collected group has its rows in the user's order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from outcore.base.regions import Grid, ceil_div
from outcore.graph.array.views import unit_axes
from outcore.graph.core.leaves import constant
from outcore.graph.core.lowering import Planner, TaskTooLargeError
from outcore.graph.core.node import Node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import Bound
from outcore.graph.core.records import RecordStage
from outcore.graph.exchange.pieces import Exchange, number_buckets
from outcore.graph.exchange.rows import ROW_BYTES, PartitionedRows, RestoredRows, locate_strip

# With this many columns the arithmetic takes far longer than reading the factor.
_WIDEST_BATCH = 256


class Groups(NamedTuple):
    """The user's row for each of the factor's, and each group's first row, then the total."""

    permutation: np.ndarray
    starts: np.ndarray


@dataclass(frozen=True, eq=False)
class Batches:
    """`grid` cuts the matrix into chunks of rows and batches of columns."""

    grid: Grid
    exchange: Exchange

    @property
    def widths(self) -> np.ndarray:
        return np.diff(self.grid.edges(1))

    def declare(self, chunks: Node, batch: int, group: int) -> list[Bound]:
        """Declare the reads of a group's rows of one batch."""
        widths, own = {"values": int(self.widths[batch])}, locate_strip(batch, self.grid.counts[0])
        return self.exchange.declare(chunks, group, widths, own)

    def collect(self, reader: Reader, group: int) -> np.ndarray:
        """Take those rows, in the user's order."""
        return np.concatenate([next(reader)[0] for _ in self.exchange.list_pieces(group)])


def _plan_batches(
    planner: Planner, groups: Groups, columns: int, batch: int, dtype: np.dtype
) -> tuple[Batches, Node]:
    """Return the batches of that width, and the vector of each row's group."""
    owners = number_buckets(groups.permutation, groups.starts)
    row_bytes = 4 * batch * dtype.itemsize + ROW_BYTES
    height = min(planner.memory // 2, 2**27) // row_bytes
    grid = Grid.regular((len(owners), columns), (planner.cap(height), batch))
    exchange = Exchange.count(owners, grid.edges(0), len(groups.starts) - 1)
    return Batches(grid, exchange), constant(owners).lower(planner)


def chain_sweeps(
    planner: Planner,
    groups: Groups,
    operand: Node,
    sweeps: Sequence[Callable[[Node, Batches], RecordStage]],
) -> Node:
    """Return `operand` after each of `sweeps` in turn, with its rows in the user's order again.

    A sweep has a record for each batch and group, whose "result" is that group's rows.
    """
    count = operand.shape[1]
    for width in list_widths(planner.cap(min(count, _WIDEST_BATCH)), count):
        batches, owners = _plan_batches(planner, groups, count, width, operand.dtype)
        stages: list[Any] = [PartitionedRows(operand, owners, batches.grid)]
        for make_sweep in sweeps:
            stages.append(make_sweep(stages[-1], batches))
        positions = np.arange(stages[-1].size).reshape(-1, len(groups.starts) - 1)
        way_back = batches.exchange.reverse()
        stages.append(RestoredRows(stages[-1], positions, owners, batches.grid, way_back))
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
    batches, owners = _plan_batches(planner, groups, 1, 1, dtype)
    rows = RestoredRows(records, positions[None], owners, batches.grid, batches.exchange.reverse())
    return unit_axes(rows, (len(groups.permutation),))
