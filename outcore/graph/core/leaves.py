"""Leaves: data in files or memory, and tensors that follow from their shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.pattern import Pattern
from outcore.base.regions import Region, Shape, extent
from outcore.base.units import KiB, MiB
from outcore.graph.core import cost
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import Materialize, materialize
from outcore.graph.core.node import Fused, Leaf, Node, node
from outcore.storage.formats.in_memory.arrays import Argument, MemoryArray, MemorySparse
from outcore.storage.source import Block, Data, Entries, Source


@node
class Constant(Leaf):
    """Data in a file or in memory."""

    data: Data
    name = "constant"
    # Data in memory of up to this size is sent to workers with the tasks, and more through scratch.
    _most_sent_bytes = 64 * KiB

    def __post_init__(self) -> None:
        self.shape, self.dtype, self.sparse = self.data.shape, self.data.dtype, self.data.sparse
        self.pattern: Pattern | None = getattr(self.data, "pattern", None)

    @property
    def grain(self) -> Shape:
        return self.data.grain if isinstance(self.data, Source) else super().grain

    @property
    def is_column_major(self) -> bool:
        # A job's identity ignores the order of an array in memory, so its tiles must not follow it.
        is_sent = self.data.is_resident and self.data.nbytes <= self._most_sent_bytes
        return not is_sent and self.data.is_column_major

    def lower(self, planner: Planner) -> Node:
        data = planner.import_entries(self.data) if isinstance(self.data, Entries) else self.source
        if isinstance(data, MemorySparse):
            data = MemorySparse(data.matrix, planner.sparse_entries)
        lowered = Constant(data)
        is_at_hand = data.is_resident and (
            not planner.limits.portable or data.nbytes <= self._most_sent_bytes
        )
        if data.location is not None or not self.size or is_at_hand:
            return lowered
        return Upload(lowered, materialize(planner, lowered).layout)


@node
class Parameter(Constant):
    """An argument of a compiled function, which has a value only during a call."""

    data: Argument
    name = "argument"
    _most_sent_bytes = MiB  # It is sent once to each worker, however many stages read it.


@node
class Upload(Materialize):
    """Data that tasks cannot reach. The calling process stores it before they start."""

    operand: Constant

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = "upload"

    @property
    def supplied(self) -> Source:
        return self.operand.source


@node
class Full(Fused):
    """A tensor whose elements all have one value."""

    shape: Shape
    dtype: np.dtype
    value: Any
    name = "full"

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        return np.broadcast_to(np.array(self.value, self.dtype), extent(region))


@node
class Counter(Fused):
    """A tensor in which each element is its own position in C order."""

    shape: Shape
    dtype = np.dtype("int64")
    name = "counter"
    cost = cost.SIMPLE

    def working_bytes(self, region: Region) -> int:
        return 2 * self.block_bytes(region) + 8 * sum(extent(region))

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        positions = np.zeros((), self.dtype)
        for span, size in zip(region, self.shape, strict=True):
            positions = positions[..., np.newaxis] * size + np.arange(span.start, span.stop)
        return positions


def constant(array: Any, dtype: np.dtype | None = None) -> Constant:
    """A constant that views a NumPy array, or holds a number."""
    return Constant(MemoryArray(np.asarray(array, dtype)))


def hold_in_memory(block: Block) -> Constant:
    """A constant that holds a computed block, dense or sparse."""
    return Constant(MemorySparse(block.tocsr()) if sp.issparse(block) else MemoryArray(block))


def value_of(target: Node) -> np.ndarray | None:
    """The value of a constant in memory, for checks that can be made at once."""
    if isinstance(target, Constant) and isinstance(target.data, MemoryArray):
        return target.data.array
    return None
