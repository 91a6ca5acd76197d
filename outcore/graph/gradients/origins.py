"""How a persisted or saved tensor was made, which only gradients need to know.

Holding the graph itself would keep every earlier step of a loop such as `x = (a @ x).persist()`
on the disk. So an origin refers to nodes weakly, and keeps a recipe for making each of them again.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from outcore.base.dtypes import INEXACT
from outcore.base.regions import Shape
from outcore.base.traversal import ancestors
from outcore.graph.core.leaves import Constant
from outcore.graph.core.node import Leaf, Node, node
from outcore.graph.custom.captures import find_captured
from outcore.graph.gradients.snapshots import fingerprint_arrays
from outcore.storage.source import Data

# A node and its pickled copies share a label, by which a copied lineage still recognises them.
_LABELS: weakref.WeakKeyDictionary[Node, str] = weakref.WeakKeyDictionary()


def label_node(target: Node, label: str | None = None) -> str:
    """The node's label. If it has none yet, it gets `label`, or else a new one."""
    return _LABELS.setdefault(target, label or uuid.uuid4().hex)


def _list_sources(each: Node) -> tuple[Node, ...]:
    return (*each.inputs, *find_captured(each))


class Lineage:
    """The nodes that a value depends on, through any number of stored tensors, held weakly."""

    def __init__(
        self, nodes: Iterable[Node], labels: Iterable[str] = (), others: Iterable[Lineage] = ()
    ) -> None:
        sources = list(ancestors(nodes, _list_sources))
        found, self._labels = set(map(weakref.ref, sources)), set(labels)
        for other in (*others, *(each.lineage for each in sources if isinstance(each, Stored))):
            found.update(other._references)
            self._labels.update(other._labels)
        self._references: list[weakref.ref[Node]] = [each for each in found if each() is not None]

    def __reduce__(self) -> tuple[Any, ...]:
        living = filter(None, (reference() for reference in self._references))
        return Lineage, ((), [*self._labels, *map(label_node, living)])

    def includes_any(self, nodes: Collection[Node]) -> bool:
        """Whether the value depends on one of `nodes`."""
        if any(_LABELS.get(each) in self._labels for each in nodes):
            return True
        return any(reference() in nodes for reference in self._references)


@node
class Forgotten(Node):
    """Stands in a rebuilt graph for a stored tensor that is no longer in use."""

    shape: Shape
    dtype: np.dtype
    lineage: Lineage
    data: Data | None  # A saved file is still there, but scratch has been removed.
    sparse: bool = False
    name = "stored tensor"

    def reopen(self) -> Node | None:
        """A node that reads the value, or None if the value has gone."""
        return None if self.data is None else _copy_stored(self.data, self.lineage)


class _PastInput(NamedTuple):
    position: int


class _PastNode(NamedTuple):
    original: weakref.ref[Node]
    make: Callable[..., Node]
    arguments: dict[str, Any]  # Each input is a `_PastInput` that points to an earlier step.


class Stored(Constant):
    """A constant that holds the value of `origin`. To all but `grad` it is a plain constant."""

    def __init__(self, data: Data, origin: Node, lineage: Lineage | None = None) -> None:
        super().__init__(data)
        # This spares the solves a look at the upper triangle.
        self.is_lower_factor = getattr(origin, "is_lower_factor", False)
        order = list(ancestors([origin]))
        # An output that the first inputs would find is refused, also after a stored step.
        found = (place for each in order if isinstance(each, Leaf) for place in each.data.searched)
        local = {place.path: place for place in found if place.is_local}  # A URL may hold secrets.
        data.searched = tuple(({place.path: place for place in data.searched} | local).values())
        links = {each: _PastInput(position) for position, each in enumerate(order)}
        steps = [_record_step(each, links) for each in order]
        self.lineage = lineage or Lineage([origin])
        # Once every leaf has gone, nobody can ask for a gradient. The steps then go too, and with
        # them the arrays in memory that they hold.
        leaves = [each for each in ancestors([origin], _list_sources) if not each.inputs]
        self._steps = weakref.WeakKeyDictionary(dict.fromkeys(leaves, steps))
        needs_snapshot = self.dtype in INEXACT and lineage is None
        self.fingerprints = fingerprint_arrays(order if needs_snapshot else ())

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy leaves the steps behind. It keeps the lineage, so that grad can refuse it.
        return _copy_stored, (self.data, self.lineage)

    def rebuild_origin(self) -> Node:
        """The graph that made this value. Nodes that still exist appear in it as themselves."""
        made: list[Node] = []
        for original, make, arguments in next(self._steps.values(), ()):
            made.append(
                original() or make(**_replace(arguments, _PastInput, lambda s: made[s.position]))
            )
        return made[-1] if made else Forgotten(self.shape, self.dtype, self.lineage, None)


class Detached(Stored):
    """Another library's array, which is computed from tensors in a way that `grad` cannot see."""

    def __init__(self, data: Data, lineages: Iterable[Lineage]) -> None:
        super().__init__(data, Constant(data), Lineage((), others=lineages))


def _copy_stored(data: Data, lineage: Lineage) -> Stored:
    return Stored(data, Constant(data), lineage)


def _record_step(each: Node, links: dict[Node, _PastInput]) -> _PastNode:
    if isinstance(each, Stored):
        data = None if getattr(each.data, "lease", None) else each.data
        make = partial(Forgotten, each.shape, each.dtype, each.lineage, data, each.sparse)
        return _PastNode(weakref.ref(each), make, {})
    arguments = _replace(each.arguments(), Node, links.__getitem__)
    return _PastNode(weakref.ref(each), type(each), arguments)


def _replace(value: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    """A node's arguments, with a replacement for each one that is a `kind`."""
    if isinstance(value, kind):
        return replacement(value)
    if type(value) is dict:
        return {name: _replace(item, kind, replacement) for name, item in value.items()}
    if type(value) is tuple:
        return tuple(_replace(item, kind, replacement) for item in value)
    return value
