"""The three kinds of node.

An *op* says what to compute. Lowering turns it into the other two: a `Fused` node is evaluated
inside whichever task reads it, and a `Stage` is computed once, a tile a task, and kept.

Nodes are dataclasses that are never changed once made. Fields that hold nodes are the inputs; the
others are the parameters, and together they are the node's identity.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, dataclass_transform

import numpy as np

from outcore.base.errors import UnsupportedError
from outcore.base.pattern import Pattern
from outcore.base.regions import Coord, Region, Shape, extent, index, volume
from outcore.storage.source import Block, Data, Source
from outcore.storage.tiles.dense import slab_shape
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.sparse import csr_bytes

if TYPE_CHECKING:  # These take nodes, and nodes take them.
    from outcore.graph.core.lowering import Planner
    from outcore.graph.core.reader import Reader
    from outcore.graph.core.reads import Reads
    from outcore.graph.core.streamed import Streamed

T = TypeVar("T")


@dataclass_transform(eq_default=False)
def node(kind: type[T]) -> type[T]:
    """Declare a node class. Nodes compare by identity, so walking a graph never recurses."""
    return dataclasses.dataclass(eq=False, repr=False)(kind)


def check_field(default: T) -> T:
    """A field that a job's identity leaves out, such as a hook for gradients.

    A field that switches an error is a plain one, or an unchecked result would pass as checked.
    """
    return dataclasses.field(default=default, metadata={"is_check": True})


@cache
def identifying_fields(kind: type) -> tuple[str, ...]:
    """Name the fields of a node, or of one of its parameters, on which its value depends."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return tuple(field.name for field in fields if not field.metadata.get("is_check"))


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(f.name for f in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()


class _SealedOnceMade(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        made = super().__call__(*arguments, **keywords)
        vars(made)["_is_sealed"] = True
        return made


class Node(metaclass=_SealedOnceMade):
    """A tensor in a graph. Its attributes can be set only while it is being made."""

    shape: Shape
    dtype: np.dtype
    name: str  # Plans, errors and the dashboard show it.
    sparse = False  # If it is true, the node is a matrix and its blocks are sparse.
    pattern: Pattern | None = None  # Every sparse node has one once it is lowered.
    compiled = False  # If it is true, evaluating the node loads Numba.
    quantizes = False  # If it is true, the node's integers stand for the real values of its input.
    # If it is true, the op reads its inputs in boxes of their grain, and so they may be streamed.
    reads_once = False
    _is_sealed = False

    if not TYPE_CHECKING:  # Otherwise the type checker would accept any attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            if self._is_sealed:
                raise AttributeError(f"{self} cannot be changed; make another node")
            object.__setattr__(self, name, value)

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

    @property
    def is_column_major(self) -> bool:
        """Whether the elements are stored with the first axis varying fastest, as in Fortran."""
        return False

    def arguments(self) -> dict[str, Any]:
        """The fields, from which an equal node can be made."""
        return {name: getattr(self, name) for name in _field_names(type(self))}

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        """The nodes among the fields. They were made earlier, so they never form a cycle."""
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
        return type(self)(**{name: _swap_nodes(v, replace) for name, v in self.arguments().items()})

    def block_bytes(self, region: Region) -> int:
        """The most bytes that the block for `region` takes."""
        if self.sparse and self.pattern is not None:
            return csr_bytes(extent(region), self.pattern.bound(region), self.dtype)
        return volume(region) * self.dtype.itemsize

    def lower(self, planner: Planner) -> Node:
        """The fused nodes and stages that compute this node. Its inputs are already lowered."""
        return self

    def stream(self, planner: Planner, grain: Shape) -> Iterable[Node]:
        """Ways to lower this op without storing it, the best first. Its readers like `grain`."""
        return ()

    @property
    def is_opaque(self) -> bool:
        """Whether a read of this lowered node calls a user's function, which may take any time."""
        return False

    @property
    def streamed(self) -> tuple[Streamed, ...]:
        """The streamed stages that a read of this lowered node makes."""
        return ()

    def select_differentiated(self, wanted: Collection[Node]) -> Sequence[int]:
        """The positions of the inputs through which gradients flow to the `wanted` nodes."""
        return range(len(self.inputs))

    def gradient(self, upstream: Node, position: int) -> Node | None:
        """The gradient for `inputs[position]`, which may keep broadcast axes and a wider dtype."""
        raise UnsupportedError(f"grad: {self.name} has no gradient; compute it outside the path")

    def gradients(self, upstream: Node, positions: Sequence[int]) -> Sequence[Node | None]:
        """The `gradient` for each of `positions`. An op whose gradients share work gives this."""
        return [self.gradient(upstream, position) for position in positions]


def _swap_nodes(value: Any, replace: Callable[[Node], Node]) -> Any:
    # As a closure this would be a cycle, which keeps persisted scratch until a collection.
    if type(value) is tuple:
        return tuple(_swap_nodes(item, replace) for item in value)
    return replace(value) if isinstance(value, Node) else value


class Leaf(Node):
    """A node that is read straight from its data."""

    data: Data

    @property
    def source(self) -> Source:
        assert isinstance(self.data, Source), "data that needs importing is replaced by lowering"
        return self.data


class Read(NamedTuple):
    """A region of a node that a task reads."""

    node: Node
    region: Region
    times: float = 1  # The planner costs it this many times.


class Fused(Node):
    """A node of which any region can be worked out from regions of its inputs."""

    cost = 0.0  # This is the time for one element, in BLAS flops. A view costs nothing.
    levels = 1  # This is what the node adds to the depth of a fused chain, which is limited.

    @property
    def works_in_place(self) -> bool:
        """Whether `apply` may be given, as `out`, a block that has the result's shape and dtype."""
        return False

    def needs(self, region: Region) -> Sequence[tuple[Node, Region]]:
        """The regions of the inputs from which `region` is worked out."""
        return ()

    def apply(self, region: Region, blocks: Sequence[Block], out: np.ndarray | None) -> Block:
        """The block for `region`, from the blocks that it `needs`. May use and return `out`."""
        raise NotImplementedError

    def working_bytes(self, region: Region) -> int:
        """The bytes that `apply` allocates, its result included."""
        return self.block_bytes(region)

    @cached_property
    def is_opaque(self) -> bool:
        return any(each.is_opaque for each in self.inputs)

    @cached_property
    def streamed(self) -> tuple[Streamed, ...]:
        return list_streamed_inputs(self)


def list_streamed_inputs(reader: Node) -> tuple[Streamed, ...]:
    """List the streamed stages that reading the inputs of a lowered node makes."""
    return tuple(dict.fromkeys(each for operand in reader.inputs for each in operand.streamed))


class SelfReading(Fused):
    """A fused node that reads its inputs piece by piece, and so `needs` no blocks beforehand."""

    def plan(self, region: Region) -> tuple[float, list[Read]]:
        """The weighted flops of evaluating `region`, and its reads of leaves and stages."""
        raise NotImplementedError

    def list_parts(self, region: Region) -> Iterable[tuple[Node, Region]]:
        """The regions of fused inputs that `evaluate` reads, in its order."""
        return ()

    def evaluate(self, region: Region, reader: Reader, out: np.ndarray | None) -> Block:
        """The block for `region`. May use and return `out`."""
        raise NotImplementedError


class Work(NamedTuple):
    """What making one tile takes, besides its reads."""

    flops: float
    slowness: float = 1  # This is the time that a flop takes, relative to one in BLAS.
    bytes: int | None = None  # This is the task's memory, if it is less than the stage's `peak`.


class Waits(NamedTuple):
    """A few `tiles` of a `stage` that are made after all the others of it that a task reads."""

    stage: Stage
    tiles: Sequence[Coord]
    others: Sequence[Read] | None = None  # If given, they stand for the reads of other nodes.


class Stage(Node):
    """A tensor that is made one tile at a time. No tile is ever changed once it is made."""

    layout: Layout
    exhaustive = False  # If it is true, even unwanted tiles are made, because they check the input.
    estimated = False  # If it is true, the work depends on values, and is only a bound.
    is_packed = False  # If it is true, the shape counts bytes, and differs from that of the op.
    slowness = 0.0  # By default, a tile's work is its elements, each as slow as this many flops.
    tiles_per_task = 1
    recent_tiles = 0  # A task of many tiles keeps this many in memory while they are committed.

    @property
    def supplied(self) -> Source | None:
        """The data with which the calling process fills this stage, if no task can reach it."""
        return None

    @property
    def resident(self) -> Source | None:
        """The supplied data, if it is in the calling process's memory and needs no copy there."""
        return self.supplied if self.supplied is not None and self.supplied.is_resident else None

    @property
    def peers(self) -> Sequence[Stage]:
        """The other stages that this one reads although they are not its inputs."""
        return ()

    @cached_property
    def op_name(self) -> str:
        """The name of the op that this stage is a part of."""
        return self.name

    def set_layout(self, layout: Layout) -> None:
        """Say how the stage is tiled, which also gives it its shape, dtype and pattern."""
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
        """How many tiles are made. Those that are known to be zero do not count."""
        counts = self.layout.grid.counts
        if self.pattern is None:
            return math.prod(counts)
        return math.prod(counts[:-2]) * self.pattern.counts.nnz

    def tiles(self) -> Iterable[Coord]:
        """The tiles to make, each after those of this stage that it reads."""
        return self.layout.tiles()

    def reads(self, coord: Coord) -> Reads:
        """All that `compute` reads, in its order. The task graph's edges follow from this."""
        return ()

    def work(self, coord: Coord) -> Work:
        """The arithmetic of making a tile."""
        return (
            Work(volume(self.layout.grid.region(coord)), self.slowness)
            if self.slowness
            else Work(0)
        )

    @cached_property
    def refetches(self) -> dict[tuple[Node, Shape, Shape], float]:
        """The planner's cache of what reading in pieces costs, by node, extent and box."""
        return {}

    @cached_property
    def remakes(self) -> dict[Node, float]:
        """The planner's cache of how many elements are made for each that this stage streams."""
        return {}

    def waits_for(self, coord: Coord) -> Waits | None:
        """Fewer tiles to wait for than all that a task reads, if those imply the rest.

        A stage that reads its own tiles gives these, or its edges would outnumber its tasks.
        """
        return None

    def working_bytes(self) -> int:
        """The most bytes that `compute` holds besides a dense tile's `out`."""
        raise NotImplementedError

    @cached_property
    def peak(self) -> int:
        """The most bytes that a task holds, with the buffers for writing its tile."""
        tiles = (1 + self.recent_tiles) * self.tile_bytes
        streaming = sum(each.stage.peak for each in list_streamed_inputs(self))
        return tiles + min(self.tile_bytes, 2**20) + self.working_bytes() + streaming

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        """Fill and return `out`, which holds garbage. A sparse stage gets None and returns CSR.

        Each `next(reader)` is the next block of `reads(coord)`.
        """
        raise NotImplementedError

    def find_rank(self, coord: Coord, block: Block) -> int | None:
        """The rank of a tile that was just computed, if it has one. The views show it."""
        return None

    def remark(self, bytes_read: int) -> str | None:
        """A line about this stage for the printed plan."""
        streamed = list_streamed_inputs(self) if self.name == self.op_name else ()
        names = " and ".join(dict.fromkeys(each.name for each in streamed))
        return f"The tasks of {self.name} make {names} in batches, unstored." if names else None
