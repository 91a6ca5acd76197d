"""The three kinds of node.

An *op* says what to compute. Lowering turns it into the other two: a `Fused` node is evaluated
inside whichever task reads it, and a `Stage` is computed once, a tile a task, and kept.

Nodes are dataclasses that are never changed once made. Fields that hold nodes are the inputs; the
others are the parameters, and together they are the node's identity.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, dataclass_transform

import numpy as np

from outcore.base.errors import UnsupportedError
from outcore.base.pattern import Pattern
from outcore.base.regions import Coord, Region, Shape, extent, index, volume
from outcore.storage.source import Block
from outcore.storage.tiles.dense import slab_shape
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.sparse import csr_bytes

if TYPE_CHECKING:
    from outcore.graph.core.lowering import Planner
    from outcore.graph.core.reader import Reader

T = TypeVar("T")


@dataclass_transform(eq_default=False)
def node(kind: type[T]) -> type[T]:
    """Declare a node class. Nodes compare by identity, so walking a graph never recurses."""
    return dataclasses.dataclass(eq=False, repr=False)(kind)


def added_field(default: T) -> T:
    """A field that is newer than its class. At its default, saved jobs keep their identity."""
    return dataclasses.field(default=default, metadata={"identity": "unless default"})


def check_field(default: T) -> T:
    """A field that switches an error or a warning. It changes no value, and so no identity."""
    return dataclasses.field(default=default, metadata={"identity": "never"})


def _is_identifying(field: dataclasses.Field[Any], value: Any) -> bool:
    rule = field.metadata.get("identity", "always")
    return rule == "always" or (rule == "unless default" and value != field.default)


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(f.name for f in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()


class Node:
    shape: Shape
    dtype: np.dtype
    name: str  # as shown in plans, errors and the dashboard
    sparse = False  # whether blocks are sparse; such a node is a matrix
    pattern: Pattern | None = None  # a sparse node has one once it is lowered
    compiled = False  # whether evaluating it loads Numba
    quantizes = False  # whether its integers stand for the real values that it was given

    def __repr__(self) -> str:
        return f"<{self.name} {self.shape} {self.dtype.name}>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def grain(self) -> Shape:
        """The smallest box that is worth reading alone."""
        return (1,) * self.ndim

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _field_names(type(self))}  # type: ignore[arg-type]

    def identifying_arguments(self) -> tuple[Any, ...]:
        """The arguments on which the value depends, as a job's identity records them."""
        pairs = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))  # type: ignore[arg-type]
        return tuple(
            (field.name, value) if field.metadata else value
            for field, value in pairs
            if _is_identifying(field, value)
        )

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        values = (v if isinstance(v, tuple) else (v,) for v in self.arguments().values())
        return tuple(item for value in values for item in value if isinstance(item, Node))

    @property
    def evaluated(self) -> tuple[Node, ...]:
        """The inputs whose values this node's value depends on directly."""
        return self.inputs

    def rewire(self, replace: Callable[[Node], Node]) -> Self:
        """The same node over other inputs."""
        if all(replace(each) is each for each in self.inputs):
            return self
        return type(self)(**{name: _swapped(v, replace) for name, v in self.arguments().items()})

    def block_bytes(self, region: Region) -> int:
        if self.sparse and self.pattern is not None:
            return csr_bytes(extent(region), self.pattern.bound(region), self.dtype)
        return volume(region) * self.dtype.itemsize

    def lower(self, planner: Planner) -> Node:
        """The fused nodes and stages that compute this node. Its inputs are already lowered."""
        return self

    def select_differentiated(self, wanted: Collection[Node]) -> Sequence[int]:
        """The positions of the inputs through which gradients flow to the `wanted` nodes."""
        return range(len(self.inputs))

    def gradient(self, upstream: Node, position: int) -> Node | None:
        """The gradient for `inputs[position]`, which may keep broadcast axes and a wider dtype."""
        raise UnsupportedError(f"grad: {self.name} has no gradient; compute it outside the path")


def _swapped(value: Any, replace: Callable[[Node], Node]) -> Any:
    # As a closure this would be a cycle, which keeps persisted scratch until a collection.
    if type(value) is tuple:
        return tuple(_swapped(item, replace) for item in value)
    return replace(value) if isinstance(value, Node) else value


class Read(NamedTuple):
    node: Node
    region: Region
    times: float = 1  # below 1 if only a part, known at run time, is read


class Fused(Node):
    """A node of which any region can be worked out from regions of its inputs."""

    cost = 0.0  # flops an element, weighted by how slow they are; 0 for a view that copies nothing
    levels = 1  # what it counts for in the depth of a fused chain, which the planner limits

    def needs(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return ()

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        """The block for `region`, from the blocks that it `needs`. May use and return `out`."""
        raise NotImplementedError

    def working_bytes(self, region: Region) -> int:
        """The bytes that `apply` allocates, its result included."""
        return self.block_bytes(region)


class Work(NamedTuple):
    flops: float
    reads: Sequence[Read]
    slowness: float = 1  # the time that a flop takes, relative to one in BLAS


class Stage(Node):
    """A tensor that is made one tile at a time. No tile is ever changed once it is made."""

    layout: Layout
    exhaustive = False  # every tile runs, wanted or not, because tiles check the input
    estimated = False  # its work is only a bound
    tiles_per_task = 1
    recent_tiles = 0  # that such a task keeps in memory, while they are committed in the background

    def set_layout(self, layout: Layout) -> None:
        self.layout, self.shape, self.dtype = layout, layout.grid.shape, layout.dtype
        self.sparse, self.pattern = layout.sparse, layout.pattern

    @property
    def grain(self) -> Shape:
        if self.layout.fields:
            return (1,)
        return (1, self.layout.grid.tile[1]) if self.sparse else slab_shape(self.layout)

    def block_bytes(self, region: Region) -> int:
        if self.layout.fields:
            return int(self.layout.fields.record_bytes[index(region)].sum())
        return super().block_bytes(region)

    @property
    def tile_bytes(self) -> int:
        """The most bytes that one tile holds."""
        if self.layout.fields:
            return int(self.layout.fields.record_bytes.max(initial=0))
        if self.sparse and self.pattern is not None:
            return csr_bytes(self.layout.grid.tile, self.pattern.most, self.dtype)
        return math.prod(self.layout.grid.tile) * self.dtype.itemsize

    @property
    def tile_count(self) -> int:
        counts = self.layout.grid.counts
        if self.pattern is None:
            return math.prod(counts)
        return math.prod(counts[:-2]) * self.pattern.counts.nnz

    def tiles(self) -> Iterable[Coord]:
        """The tiles to make, each after those of this stage that it reads."""
        return self.layout.tiles()

    def work(self, coord: Coord) -> Work:
        raise NotImplementedError

    def waits_for(
        self, coord: Coord
    ) -> tuple[Sequence[Read], Sequence[tuple[Stage, Coord]]] | None:
        """For a stage that reads itself: a few reads and tiles that imply all the other reads."""
        return None

    def working_bytes(self) -> int:
        """The most bytes that `compute` holds besides a dense tile's `out`."""
        raise NotImplementedError

    @cached_property
    def peak(self) -> int:
        """The most bytes that a task holds, with the buffers for writing its tile."""
        tiles = (1 + self.recent_tiles) * self.tile_bytes
        return tiles + min(self.tile_bytes, 2**20) + self.working_bytes()

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        """Fill and return `out`, which holds garbage. A sparse stage gets None and returns CSR."""
        raise NotImplementedError

    def remark(self, bytes_read: int) -> str | None:
        """A line about this stage for the printed plan."""
        return None


def ancestors(
    roots: Iterable[T], parents: Callable[[T], Iterable[T]] = attrgetter("inputs")
) -> Iterator[T]:
    """`roots` and all they are made from, inputs first. Iterative, since graphs can be deep."""
    seen: set[T] = set()
    stack: list[tuple[T | None, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        current, remaining = stack[-1]
        following = next((each for each in remaining if each not in seen), None)
        if following is not None:
            seen.add(following)
            stack.append((following, iter(parents(following))))
        else:
            stack.pop()
            if current is not None:
                yield current
