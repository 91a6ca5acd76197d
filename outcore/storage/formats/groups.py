"""Finding a tensor by key among Zarr's or HDF5's groups, AnnData's sparse groups included."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import index
from typing import Any, NamedTuple

from outcore.base.errors import FormatError, InvalidArgumentError
from outcore.storage.files.location import Location
from outcore.storage.formats.chunked import ChunkedArray
from outcore.storage.formats.compressed import Compressed, SourceVector
from outcore.storage.source import Data

_KEYS_SHOWN = 40
_GROUPS_SEARCHED = 1000  # HDF5's links can form a cycle.
_FEW_ENTRIES = 2**24
_COMPRESSED_AXIS = {"csr_matrix": 0, "csc_matrix": 1, "csr": 0, "csc": 1}


class Item(NamedTuple):
    """An array or a group in a hierarchy."""

    is_array: bool
    attributes: Mapping[str, Any]
    dimensions: Sequence[str] = ()
    is_scalar: bool = False  # xarray can read it, although it names no dimension.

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

    def list_coordinates(self) -> list[str]:
        """The names of the neighbours that, by the CF conventions, only describe this array."""
        named = (self.attributes.get(role) for role in ("coordinates", "bounds", "grid_mapping"))
        return [*self.dimensions, *" ".join(n for n in named if isinstance(n, str)).split()]


class Hierarchy(ABC):
    """Groups and arrays. Their keys are paths without a leading slash, and the root's is empty."""

    location: Location

    @abstractmethod
    def find(self, key: str) -> Item | None:
        """The item at `key`, if there is one."""

    @abstractmethod
    def children(self, key: str) -> Iterable[str]:
        """The names below a group, of which some may be neither arrays nor groups."""

    @abstractmethod
    def open_array(self, key: str) -> ChunkedArray:
        """Open the array that `find` has found at `key`."""

    def explain_absence(self, key: str) -> None:  # noqa: B027
        """Raise a precise error, if there is more to say than that `key` names nothing."""

    def open(self, key: str | None) -> Data:
        """Open the tensor at `key`. With no key, open AnnData's X or the only tensor."""
        path = self.choose_key() if key is None else key
        item = None if path is None else self.find(path)
        if path is None or item is None or not item.is_tensor:
            self.explain_absence(path or "X")
            raise make_key_error(
                self.location, key, self._list_tensors(path if path and item else "")
            )
        return self.open_tensor(path, item)

    def open_tensor(self, key: str, item: Item) -> Data:
        """Open the array or the sparse group that `find` has found at `key`."""
        if item.compressed_axis is None or item.is_array:
            return self.open_array(key)
        return self._open_sparse(key, item, item.compressed_axis)

    def choose_key(self) -> str | None:
        """The key of the one tensor that a user can mean without giving a key, if there is one."""
        root = self.find("")
        if root and root.is_tensor:
            return ""
        if root and root.attributes.get("encoding-type") == "anndata":
            return "X" if self.find("X") else None
        if self.find("X") and self.find("var"):  # `raw` and old files are not marked as AnnData.
            return "X"
        keys = list(islice(self._list_tensors(""), _KEYS_SHOWN))
        if 1 < len(keys) < _KEYS_SHOWN:
            items = filter(None, map(self.find, keys))
            coordinates = {name for item in items for name in item.list_coordinates()}
            keys = [key for key in keys if key not in coordinates]
        return keys[0] if len(keys) == 1 else None

    def _list_tensors(self, key: str) -> Iterator[str]:
        groups = deque([key])
        for _ in range(_GROUPS_SEARCHED):
            if not groups:
                return
            group = groups.popleft()
            for name in self.children(group):
                if item := self.find(path := child_key(group, name)):
                    if item.is_tensor:
                        yield path
                    else:
                        groups.append(path)

    def _open_sparse(self, key: str, item: Item, axis: int) -> Compressed:
        label = label_of(self.location, key)
        found = item.attributes.get("shape", item.attributes.get("h5sparse_shape"))
        try:
            shape = tuple(map(index, found))
        except TypeError:
            raise FormatError(f"{label} has the shape {found!r}; write it again") from None
        sources = []
        for name in ("data", "indices", "indptr"):
            part = self.find(child_key(key, name))
            if part is None or not part.is_array:
                self.explain_absence(child_key(key, name))
                raise FormatError(f"{label} lacks the array {name!r}; write it again")
            sources.append(self.open_array(child_key(key, name)))
        values, indices, offsets = map(SourceVector, sources)
        matrix = Compressed(self.location, label, shape, values, indices, offsets, axis)
        # Unwritten indices all read as one value, which each row or column needs at most once.
        spare = indices.size - offsets.size - _FEW_ENTRIES
        if spare > 0 and spare > (written := sources[1].count_written()):
            raise FormatError(
                f"{label} declares {indices.size} entries, and at most {written} of them were "
                "written; write it again"
            )
        matrix.overhead += max(source.overhead for source in sources)  # They decode in turn.
        return matrix


def child_key(key: str, name: str) -> str:
    """The key of `name` in the group at `key`."""
    return f"{key}/{name}" if key else name


def label_of(location: Location, key: str) -> str:
    """The name that messages give to the item at `key`."""
    return f"{location}[{key!r}]" if key else str(location)


def make_key_error(
    location: Location, key: str | None, keys: Iterable[str]
) -> InvalidArgumentError:
    """The error for a wrong or missing key, which lists the right ones."""
    shown = [repr(each) for each in islice(keys, _KEYS_SHOWN + 1)]
    if len(shown) > _KEYS_SHOWN:
        shown[-1] = "..."
    problem = "needs a key" if key is None else f"has no array at key {key!r}"
    choice = f"give as the key one of {', '.join(shown)}" if shown else "there is no array to name"
    return InvalidArgumentError(f"{location} {problem}; {choice}")
