"""Stages whose tiles are records: a few named vectors, each of a bounded length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from outcore.base.regions import Grid, Region, index, meet, shift
from outcore.graph.core import cost
from outcore.graph.core.node import Fused, Node, Stage, node
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Fields, Layout


class RecordStage(Stage):
    """Its shape is the number of records, and `compute` returns a dict of vectors.

    A task reads a field with `Reader.record`, and declares that as a read of the record's position.
    """

    def set_fields(self, dtypes: Mapping[str, Any], bounds: Any) -> None:
        """`bounds` has a row for each record, with the greatest length of each field."""
        table = np.array(bounds, np.int64).reshape(-1, len(dtypes))
        fields = Fields({name: np.dtype(each) for name, each in dtypes.items()}, table)
        grid = Grid.regular((len(table),), (1,))
        self.set_layout(Layout(grid, np.dtype("uint8"), fields=fields))


@node
class Field(Fused):
    """One field of every record, joined into a vector. Each is padded with zeros to its bound."""

    records: RecordStage
    field: str
    cost = cost.SIMPLE

    def __post_init__(self) -> None:
        fields, self.name = self.records.layout.fields, self.records.name
        assert fields is not None
        *starts, size = np.cumsum([0, *fields.bounds_of(self.field)]).tolist()
        lengths = np.maximum(1, fields.bounds_of(self.field))
        self._most_bytes_each = (fields.record_bytes / lengths).max(initial=0)
        self._parts = Grid((size,), (tuple(starts),))
        self.shape, self.dtype = (size,), fields.dtypes[self.field]

    def needs(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.records, self._parts.touching(region))]

    def working_bytes(self, region: Region) -> int:
        # A region elsewhere may begin and end in the two largest records, and span fuller ones.
        spanned = int(self._most_bytes_each * len(region[0]))
        return self.block_bytes(region) + 2 * self.records.tile_bytes + spanned

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        result = np.zeros(len(region[0]), self.dtype)
        for position, record in zip(self._parts.touching(region)[0], blocks[0], strict=True):
            vector, start = record[self.field], self._parts.starts[0][position]
            if part := meet(shift(range(len(vector)), start), region[0]):
                result[index((part,), region)] = vector[index((shift(part, -start),))]
        return result
