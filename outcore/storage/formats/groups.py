"""Finding a tensor by key among Zarr's or HDF5's groups, AnnData's sparse groups included."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from operator import index
from typing import Any, NamedTuple

from outcore.base.errors import FormatError, InvalidArgumentError
from outcore.storage.files.location import Location
from outcore.storage.formats.compressed import Compressed
from outcore.storage.formats.vectors import SourceVector
from outcore.storage.source import Data, Source

_KEYS_SHOWN = 40
_GROUPS_SEARCHED = 1000  # HDF5's links can form a cycle
_COMPRESSED_AXIS = {"csr_matrix": 0, "csc_matrix": 1, "csr": 0, "csc": 1}


class Node(NamedTuple):
    is_array: bool
    attributes: Mapping[str, Any]

    @property
    def compressed_axis(self) -> int | None:
        # AnnData before 0.7 used the h5sparse names.
        name = self.attributes.get("encoding-type", self.attributes.get("h5sparse_format"))
        return _COMPRESSED_AXIS.get(
            name.decode("latin-1") if isinstance(name, bytes) else str(name)
        )

    @property
    def is_tensor(self) -> bool:
        return self.is_array or self.compressed_axis is not None


class Hierarchy(ABC):
    """Keys are paths without a leading slash; the root's is empty."""

    location: Location

    @abstractmethod
    def node(self, key: str) -> Node | None: ...

    @abstractmethod
    def children(self, key: str) -> Iterable[str]:
        """The names below a group, of which some may be no node."""

    @abstractmethod
    def array(self, key: str) -> Source: ...

    def open(self, key: str | None) -> Data:
        path = self._default_key() if key is None else key
        node = None if path is None else self.node(path)
        if path is None or node is None or not node.is_tensor:
            raise key_error(self.location, key, self._tensor_keys(path if path and node else ""))
        if node.compressed_axis is None or node.is_array:
            return self.array(path)
        return self._compressed(path, node, node.compressed_axis)

    def _default_key(self) -> str | None:
        root = self.node("")
        if root and root.is_tensor:
            return ""
        if root and root.attributes.get("encoding-type") == "anndata":
            return "X" if self.node("X") else None
        if self.node("X") and self.node("var"):  # `raw`, and AnnData before 0.8
            return "X"
        keys = list(islice(self._tensor_keys(""), 2))
        return keys[0] if len(keys) == 1 else None

    def _tensor_keys(self, key: str) -> Iterator[str]:
        groups = deque([key])
        for _ in range(_GROUPS_SEARCHED):
            if not groups:
                return
            group = groups.popleft()
            for name in self.children(group):
                if node := self.node(path := child_key(group, name)):
                    if node.is_tensor:
                        yield path
                    else:
                        groups.append(path)

    def _compressed(self, key: str, node: Node, axis: int) -> Compressed:
        label = label_of(self.location, key)
        found = node.attributes.get("shape", node.attributes.get("h5sparse_shape"))
        try:
            shape = tuple(map(index, found))
        except TypeError:
            raise FormatError(f"{label} has the shape {found!r}; write it again") from None
        sources = []
        for name in ("data", "indices", "indptr"):
            part = self.node(child_key(key, name))
            if part is None or not part.is_array:
                raise FormatError(f"{label} lacks the array {name!r}; write it again")
            sources.append(self.array(child_key(key, name)))
        values, indices, offsets = map(SourceVector, sources)
        matrix = Compressed(self.location, label, shape, values, indices, offsets, axis)
        matrix.overhead += max(source.overhead for source in sources)  # one decodes at a time
        return matrix


def child_key(key: str, name: str) -> str:
    return f"{key}/{name}" if key else name


def label_of(location: Location, key: str) -> str:
    return f"{location}[{key!r}]" if key else str(location)


def key_error(location: Location, key: str | None, keys: Iterable[str]) -> InvalidArgumentError:
    shown = [repr(each) for each in islice(keys, _KEYS_SHOWN + 1)]
    if len(shown) > _KEYS_SHOWN:
        shown[-1] = "..."
    problem = "needs a key" if key is None else f"has no array at key {key!r}"
    choice = f"give as the key one of {', '.join(shown)}" if shown else "there is no array to name"
    return InvalidArgumentError(f"{location} {problem}; {choice}")
