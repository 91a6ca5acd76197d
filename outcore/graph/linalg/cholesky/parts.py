"""What the ops on sparse and on low-rank factors have in common.

Such a factor lowers to a stage of records, and a stored one is a constant of such records. Neither
has the matrix's shape, so the ops that take one are told their own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from outcore.base.dtypes import real_of
from outcore.base.errors import IntegrityError, UnsupportedError
from outcore.base.regions import Coord, Grid, Shape
from outcore.graph.array.views import dense
from outcore.graph.core.footprint import count_slab_bytes
from outcore.graph.core.leaves import Full
from outcore.graph.core.lowering import Planner
from outcore.graph.core.node import Leaf, Node, Stage, node
from outcore.graph.core.reader import Reader
from outcore.graph.core.reads import FieldRead, Reads, bound_records
from outcore.graph.linalg.batches import ColumnBatches, stream_columns
from outcore.storage.source import Block
from outcore.storage.tiles.layout import Layout


def describe_damage(store: Any, fault: str) -> IntegrityError:
    """Return the error for a stored factor whose checksums are right but whose contents are not."""
    return IntegrityError(f"{store.label}: {fault}; restore it, or save again with overwrite=True")


def check_metadata(store: Any, size: int, bounds: np.ndarray | None) -> None:
    """Raise unless a store has the `size` and the `bounds` that its records imply, if any."""
    noted = store.notes.get("factor", {}).get("size", size)
    if noted != size or bounds is None or not np.array_equal(bounds, store.fields.bounds):
        raise describe_damage(store, "the metadata does not describe the factor's records")


def read_permutation(store: Any, positions: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Join the `users` of a store's records at `positions`, whose rows begin at `starts`."""
    users = [store.read_field(at, "users") for at in positions.tolist()]
    order = np.concatenate(users)
    is_whole = np.array_equal(list(map(len, users)), np.diff(starts))
    if not is_whole or not np.array_equal(np.sort(order), np.arange(len(order))):
        raise describe_damage(store, "the factor's permutation does not have each row once")
    return order


@contextmanager
def blame_store(factor: Node) -> Iterator[None]:
    """Report an index that leads nowhere as damage, if the factor was read from a store."""
    try:
        yield
    except IndexError as error:
        if not isinstance(factor, Leaf):
            raise
        raise describe_damage(factor.source, f"the factor is damaged ({error})") from None


class FactorOp(Node):
    """An op that makes or uses a factor's records."""

    def gradient(self, upstream: Node, position: int) -> Node:
        raise UnsupportedError(
            "grad: a sparse or low-rank factor from cho_factor has no gradient for its matrix. "
            "f.inverse_diagonal() is that of f.logdet() for the diagonal, and a change da moves "
            "x = f.solve(b) by -f.solve(da @ x). For a matrix that is small enough, factor "
            "a.todense() with no tolerance"
        )


@node
class FactorSweeps(FactorOp):
    """`operand` times L or Lᴴ for each of `adjoints` in turn, or times their inverses.

    The rows are permuted before and after, so both `operand` and the result have the user's order.
    """

    factor: Node
    operand: Node
    solves: bool
    adjoints: tuple[bool, ...]
    name = "cho_solve"
    # This stage sweeps a batch of columns. It takes the same fields as this op, and a width.
    batches: ClassVar[Callable[..., ColumnBatches]]

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.operand.shape, self.operand.dtype

    @property
    def evaluated(self) -> tuple[Node, ...]:
        # The factor has no value as a tensor, so nothing may compute or store it as one.
        return (self.operand,)

    def lower(self, planner: Planner) -> Node:
        if not self.size:
            return Full(self.shape, self.dtype, 0)
        return self.chain(planner, dense(self.operand))

    def stream(self, planner: Planner, grain: Shape) -> Iterable[Node]:
        operand = dense(self.operand)
        make = partial(type(self).batches, self.factor, self.solves, self.adjoints, operand)
        return stream_columns(planner, operand, make)

    def gradient(self, upstream: Node, position: int) -> Node:
        if position == 0:
            return super().gradient(upstream, position)
        return replace(self, operand=upstream, adjoints=tuple(not a for a in self.adjoints[::-1]))

    def chain(self, planner: Planner, operand: Node) -> Node:
        """Return the stages that sweep a dense `operand`, which is not empty."""
        raise NotImplementedError


@node
class FactorPart(FactorOp):
    """The "lower", "permutation", "logdet" or "inverse_diagonal" of a factor."""

    factor: Node
    part: str
    rows: int
    value_dtype: np.dtype
    has_sparse_lower = False

    def __post_init__(self) -> None:
        self.name, self.sparse = self.part, self.part == "lower" and self.has_sparse_lower
        self.is_lower_factor = self.part == "lower"
        self.shape, self.dtype = {
            "lower": ((self.rows, self.rows), self.value_dtype),
            "permutation": ((self.rows,), np.dtype(np.int64)),
            "logdet": ((), real_of(self.value_dtype)),
            "inverse_diagonal": ((self.rows,), real_of(self.value_dtype)),
        }[self.part]


@node
class LogDetSum(Stage):
    """The sum of the terms that the records at `positions` hold."""

    factor: Node
    positions: np.ndarray
    name = "logdet"

    def __post_init__(self) -> None:
        self.set_layout(Layout(Grid.regular((), ()), real_of(self.factor.dtype)))

    def reads(self, coord: Coord) -> Reads:
        terms = (FieldRead(self.factor, at, {"logdet": range(1)}) for at in self.positions)
        return [bound_records(self.factor, range(self.factor.size), 8 * len(self.positions), terms)]

    def working_bytes(self) -> int:
        return count_slab_bytes(self.factor) + 256 * len(self.positions)

    def compute(self, coord: Coord, reader: Reader, out: Any) -> Block:
        with blame_store(self.factor):
            out[...] = np.sum([term[0] for (term,) in reader])
        return out
