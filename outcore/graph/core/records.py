"""Stages whose tiles are records: a few named vectors, each of a bounded length."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from outcore.base.regions import Coord, Grid
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Leaf, Node, Stage, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import FieldRead, Reads
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Fields, Layout
from outcore.storage.tiles.packed import RecordStore


class TreePlaces(NamedTuple):
    """Where each record lies in a picture of a tree whose width is 1 and whose root has level 0."""

    levels: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


class RecordStage(Stage):
    """Its shape is the number of records, and `compute` returns a dict of vectors."""

    # This names a choice that the contents depend on and the layout does not show, such as an
    # ordering. A job never mixes tiles that were made under different choices.
    arrangement = ""

    def set_fields(
        self,
        dtypes: Mapping[str, Any],
        bounds: Any,
        dtype: Any = "uint8",
        estimates: np.ndarray | None = None,
    ) -> None:
        """`bounds` has a row for each record, with the greatest length of each field.

        If the records stand for a tensor, `dtype` is that tensor's. If they are likely to be far
        smaller than their bounds, `estimates` has the bytes to expect of each.
        """
        table = np.array(bounds, np.int64).reshape(-1, len(dtypes))
        fields = Fields({name: np.dtype(each) for name, each in dtypes.items()}, table, estimates)
        grid = Grid.regular((len(table),), (1,))
        self.set_layout(Layout(grid, np.dtype(dtype), fields=fields))

    def place_in_tree(self) -> TreePlaces | None:
        """Return the places of the records for the dashboard, if they form a tree."""
        return None

    def place_in_grid(self) -> np.ndarray | None:
        """Return each record's row and column for the dashboard, if they are a matrix's tiles."""
        return None


@node
class RecordCopy(RecordStage):
    """The same records as a finished store has."""

    records: Leaf
    name = "copy"

    def __post_init__(self) -> None:
        self._store = cast(RecordStore, self.records.source)
        self.set_layout(self._store.layout)

    def lower(self, planner: Planner) -> Node:
        return planner.first_fitting([self])

    def reads(self, coord: Coord) -> Reads:
        return [FieldRead(self.records, coord[0], dict.fromkeys(self._store.fields.dtypes))]

    def working_bytes(self) -> int:
        return 2 * self._store.slab_bytes

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        return dict(zip(self._store.fields.dtypes, next(reader), strict=True))
