"""What `Stage.reads` may list besides a plain `Read`.

The planner costs that list, and makes the task wait for it. The task takes its blocks in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from outcore.base.regions import Region, Shape, boxes, split
from outcore.graph.core.node import Leaf, Node, Read
from outcore.storage.tiles.layout import Fields


class Pieces(NamedTuple):
    """A region that the task takes one `box` at a time, in C order.

    If a `batch` is given, the task takes all the boxes of one before those of the next.
    """

    node: Node
    region: Region
    box: Shape
    batch: Shape | None = None


class Slabs(NamedTuple):
    """Operands that the task takes side by side, in slabs of `span`.

    The planner costs `list_reads(span)`, and the task takes `list_reads(slab)` for each slab. `cut`
    is the slabs' depth, or a function that lists them. A `Pieces` in the list is not cut again.
    """

    list_reads: Callable[[range], Iterable[Read | Pieces | Bound]]
    span: range
    cut: int | Callable[[range], Iterable[range]]


class FieldRead(NamedTuple):
    """Some fields of one record, each whole or a span of it. Its block is a list of vectors."""

    node: Node
    position: int
    spans: Mapping[str, range | None]

    def count_bytes(self, is_likely: bool) -> int:
        """Return the most bytes that the vectors take, or else how many they are likely to."""
        fields, size = get_fields(self.node), 0
        for name, span in self.spans.items():
            length = fields.bounds_of(name)[self.position] if span is None else len(span)
            size += int(length) * fields.dtypes[name].itemsize
        return min(size, int(fields.likely_bytes[self.position])) if is_likely else size


class Bound(NamedTuple):
    """A region of which the task reads a part, which the planner only estimates.

    It costs `times` reads of the `likely` part, in pieces of shape `box`. If values decide what is
    read, the task passes that to `Reader.stream`. Reads that are known, but too many to cost one by
    one, are `listed` lazily here, and the task takes them in their turn.
    """

    node: Node
    region: Region
    times: float = 1
    box: Shape | None = None
    likely: Region | None = None
    listed: Iterable[Read | FieldRead] = ()


Reads = Iterable[Read | Pieces | Slabs | FieldRead | Bound]


def get_fields(records: Node) -> Fields:
    """Return the fields of a stage of records, or of a constant that holds records."""
    holder: Any = records.source if isinstance(records, Leaf) else records
    return holder.layout.fields


def bound_records(
    records: Node, positions: range, size: float, listed: Iterable[FieldRead] = ()
) -> Bound:
    """Return the bound for about `size` bytes from some of the records at `positions`."""
    total = get_fields(records).likely_bytes[positions.start : positions.stop].sum()
    return Bound(records, (positions,), size / max(1, int(total)), listed=listed)


def list_streamed(reads: Reads) -> Iterator[Read | FieldRead]:
    """Yield one read for each block that the task takes."""
    for each in reads:
        if isinstance(each, (Read, FieldRead)):
            yield each
        elif isinstance(each, Pieces):
            for batch in boxes(each.region, each.batch) if each.batch else [each.region]:
                yield from (Read(each.node, part) for part in boxes(batch, each.box))
        elif isinstance(each, Bound):
            yield from each.listed
        else:
            list_reads, span, cut = each
            for slab in split(span, cut) if isinstance(cut, int) else cut(span):
                yield from [Read(r[0], r[1]) for r in list_reads(slab) if type(r) is not Bound]
