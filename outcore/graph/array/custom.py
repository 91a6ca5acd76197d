"""Users' own tile functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import Region, Shape, extent, index, volume, whole
from outcore.base.sparse_arrays import from_user, to_pydata
from outcore.graph.array.views import Needs, broadcast_shape, unbroadcast
from outcore.graph.core import cost
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import materialize
from outcore.graph.core.node import Fused, Node, node
from outcore.storage.source import Block

# What a user's function is assumed to allocate, in blocks of its result's size.
_TEMPORARIES = 6


def _checked(op: str, block: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    block = block.todense() if hasattr(block, "todense") else block
    block = np.asarray(block)
    if block.shape != shape or not np.can_cast(block.dtype, dtype, "same_kind"):
        raise InvalidArgumentError(
            f"{op}: the function returned shape {block.shape} of {block.dtype.name}, where shape "
            f"{shape} of {dtype.name} was due; change it, or pass dtype="
        )
    return block.astype(dtype, copy=False)


def _read_only(block: Block) -> Any:
    """A block may be shared with other readers, so a user's function must not change it."""
    if sp.issparse(block):
        return to_pydata(block.copy())
    view = block.view()
    view.flags.writeable = False
    return view


@node
class Pairwise(Fused):
    function: Callable[..., Any]
    x: Node
    y: Node
    dtype: np.dtype
    name = "pairwise"

    def __post_init__(self) -> None:
        self.shape = (self.x.shape[0], self.y.shape[0])
        self._features = self.x.size // max(1, self.shape[0])
        self.cost = cost.TRANSCENDENTAL + 2 * self._features

    @property
    def grain(self) -> Shape:
        return (64, 64)

    def needs(self, region: Region) -> Needs:
        pairs = zip((self.x, self.y), region, strict=True)
        return [(points, (span, *whole(points.shape[1:]))) for points, span in pairs]

    def working_bytes(self, region: Region) -> int:
        # Differences taken by broadcasting have an axis of features; sensible code with many
        # features uses a product instead.
        return 8 * volume(region) * (_TEMPORARIES + 2 * min(self._features, 16))

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        block = self.function(*map(_read_only, blocks))
        return _checked(self.name, block, extent(region), self.dtype)


@node
class MapBlocks(Fused):
    function: Callable[..., Any]
    operands: tuple[Node, ...]
    dtype: np.dtype
    whole_axes: tuple[int, ...]
    sparse_result: bool
    sparse_blocks: tuple[bool, ...]  # as promised, though a sparse product may be planned as dense
    name = "map_blocks"
    cost = cost.TRANSCENDENTAL

    def __post_init__(self) -> None:
        self.shape = broadcast_shape(self.name, *(each.shape for each in self.operands))
        self.sparse = self.sparse_result and self.operands[0].sparse
        self.pattern = self.operands[0].pattern if self.sparse else None

    @property
    def grain(self) -> Shape:
        return tuple(max(1, n) if a in self.whole_axes else 1 for a, n in enumerate(self.shape))

    def _widened(self, region: Region) -> Region:
        return tuple(
            range(self.shape[a]) if a in self.whole_axes else s for a, s in enumerate(region)
        )

    def needs(self, region: Region) -> Needs:
        return [(each, unbroadcast(self._widened(region), each.shape)) for each in self.operands]

    def working_bytes(self, region: Region) -> int:
        itemsize = max(each.dtype.itemsize for each in (self, *self.operands))
        if self.sparse_blocks != tuple(each.sparse for each in self.operands):
            itemsize += 8  # for the indices
        return (
            _TEMPORARIES * self.block_bytes(self._widened(region)) * itemsize // self.dtype.itemsize
        )

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        pairs = zip(blocks, self.sparse_blocks, strict=True)
        blocks = [sp.csr_array(b) if sparse and not sp.issparse(b) else b for b, sparse in pairs]
        block, given = self.function(*map(_read_only, blocks)), self._widened(region)
        if not self.sparse:
            return _checked(self.name, block, extent(given), self.dtype)[index(region, given)]
        matrix = from_user(block, self.name)
        if matrix is None or matrix.shape != extent(given) or matrix.nnz > blocks[0].nnz:
            raise InvalidArgumentError(
                "map_blocks: for a sparse result the function must return a sparse block of the "
                "same shape with no more entries; call .todense() on the input otherwise"
            )
        return matrix[index(region, given)[:2]].astype(self.dtype)

    def lower(self, planner: Planner) -> Node:
        # Stored, so that the function runs once for each element however often it is read.
        return materialize(planner, self)
