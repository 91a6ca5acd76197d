"""Fused nodes that have the entries of a sparse matrix, with other values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from outcore.base import buffers
from outcore.base.regions import Region, whole
from outcore.graph.array.elementwise import Function, Operand
from outcore.graph.array.support import count_foreign_bytes, find_support
from outcore.graph.array.views import Needs, unbroadcast
from outcore.graph.core.footprint import Selective, footprint
from outcore.graph.core.node import Node, node
from outcore.kernels.stored_entries import LOOKUP_BYTES, at_entries, with_values
from outcore.storage.source import Block


class SampledView(Selective):
    """A node with the entries of `matrix`. Its blocks share their indices with that one's."""

    matrix: Node
    sparse = True

    def __post_init__(self) -> None:
        x = self.matrix
        self.shape, self.pattern, self.support = x.shape, x.pattern, find_support(x)

    @property
    def grain(self) -> tuple[int, ...]:
        return self.matrix.grain

    def count_entries(self, region: Region) -> int:
        """Return the most entries that `region` has."""
        assert self.pattern is not None
        return self.pattern.bound(region)

    @cached_property
    def largest_bytes(self) -> int:
        """The most that other operands take for a tile. The fullest one need not be the largest."""
        assert self.pattern is not None
        dense = [need for need in self.needs(whole(self.pattern.grid.tile)) if not need[0].sparse]
        return sum(footprint(*need) for need in dense) + count_foreign_bytes(self)

    def measure_operands(self, region: Region) -> tuple[int, int]:
        return self.largest_bytes, LOOKUP_BYTES * self.count_entries(region)


@node
class AtEntries(SampledView):
    """An `Elementwise` of `operands`, at the stored entries of `matrix` alone."""

    matrix: Node
    function: Function
    operands: tuple[Operand, ...]
    dtype: np.dtype
    options: tuple[tuple[str, Any], ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name, self.cost = self.function.name, self.function.cost

    def needs(self, region: Region) -> Needs:
        return [(each, unbroadcast(region, each.shape)) for each in self.inputs]

    def working_bytes(self, region: Region) -> int:
        gathered = sum(x.dtype.itemsize for x in self.inputs if not x.sparse and x.size > 1)
        each_entry = self.dtype.itemsize + self.function.temporary_bytes + gathered
        return self.count_entries(region) * each_entry

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        matrix, remaining = blocks[0], iter(blocks[1:])
        values = [
            at_entries(next(remaining), matrix) if isinstance(each, Node) else each
            for each in self.operands
        ]
        out = buffers.empty((matrix.nnz,), self.dtype) if self.function.uses_out else None
        result = self.function.kernel(*values, out=out, **dict(self.options))
        return with_values(matrix, np.asarray(result, self.dtype))
