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
from outcore.graph.core import cost
from outcore.graph.core.footprint import Selective, footprint
from outcore.graph.core.node import Node, node
from outcore.kernels import sampling
from outcore.kernels.reductions.entries import locate_entries
from outcore.kernels.stored_entries import LOOKUP_BYTES, at_entries, with_values
from outcore.storage.source import Block

# A term of a dot product of gathered rows takes as long as this many flops in BLAS.
TERM_COST = 16.0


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


@node
class DotsAtEntries(SampledView):
    """For each entry (i, j) of `matrix`, row i of `left` times row j of `right`."""

    matrix: Node
    left: Node
    right: Node
    name = "sampled_matmul"
    compiled = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dtype, self.cost = self.left.dtype, cost.SIMPLE + TERM_COST * self.left.shape[1]

    def needs(self, region: Region) -> Needs:
        (rows, columns), inner = region, range(self.left.shape[1])
        return [(self.matrix, region), (self.left, (rows, inner)), (self.right, (columns, inner))]

    def working_bytes(self, region: Region) -> int:
        # `largest_bytes` covers making the operands contiguous.
        return self.block_bytes(region) + self.count_entries(region) * self.matrix.dtype.itemsize

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        matrix, left, right = blocks[0].tocsr(), *blocks[1:]
        values = sampling.dot_rows(left, right, locate_entries(matrix, 0), matrix.indices)
        return with_values(matrix, values)
