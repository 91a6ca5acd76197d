"""The metadata of Zarr arrays and groups, for those that are opened and those around an output."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, Literal

from outcore.storage.files.location import JOB_SUFFIX, Location
from outcore.storage.tiles.metadata import find_record

_V3 = "zarr.json"


@dataclass(frozen=True)
class ZarrNode:
    """An array or a group, in Zarr v2 or v3."""

    location: Location
    documents: dict[str, dict[str, Any]]  # These are its metadata files, by name.

    @property
    def version(self) -> Literal[2, 3]:
        return 3 if _V3 in self.documents else 2

    @property
    def is_array(self) -> bool:
        return ".zarray" in self.documents or self._field(_V3, "node_type", str) == "array"

    @property
    def dtype(self) -> str | None:
        return self._field(_V3, "data_type", str) or self._field(".zarray", "dtype", str)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """An array's shape. A group has none."""
        shape = self._field(_V3 if self.version == 3 else ".zarray", "shape", list)
        return None if shape is None else tuple(shape)

    @property
    def attributes(self) -> dict[str, Any]:
        return self._field(_V3, "attributes", dict) or self.documents.get(".zattrs", {})

    @property
    def dimensions(self) -> list[str]:
        """The names by which xarray matches an array's axes with its neighbours' axes."""
        names = self._field(_V3, "dimension_names", list)
        return names or self._field(".zattrs", "_ARRAY_DIMENSIONS", list) or []

    @property
    def is_named_scalar(self) -> bool:
        """Whether xarray takes this for a variable with no axes."""
        names = self._field(".zattrs", "_ARRAY_DIMENSIONS", list)
        return (self.shape == ()) if self.version == 3 else names == []

    @property
    def encoding(self) -> str | None:
        """What AnnData takes this for, such as "anndata", "dataframe" or "csr_matrix"."""
        return self.attributes.get("encoding-type")

    @property
    def is_tensor(self) -> bool:
        return self.shape is not None or self.encoding in ("csr_matrix", "csc_matrix")

    @property
    def is_outcores(self) -> bool:
        return "outcore" in self.attributes or self.location.read_mark() is not None

    def read_members(self) -> dict[str, ZarrNode]:
        """Read the nodes directly below a group."""
        names = self.location.children() if self.shape is None else []
        names = [name for name in names if not name.endswith(JOB_SUFFIX)]  # These are private.
        return {name: node for name in names if (node := read_node(self.location / name))}

    def is_saved_around(self, key: str) -> bool:
        """Whether this group holds only the store `key` and what was saved together with it."""
        members = self.read_members()
        record = find_record(members[key].attributes) if key in members else None
        saved = record.get("notes", {}).get("group") if record else None
        return saved is not None and not self.attributes and members.keys() <= {key, *saved}

    def _field(self, document: str, name: str, kind: type) -> Any:
        value = self.documents.get(document, {}).get(name)
        return value if isinstance(value, kind) else None


def parse_node(folder: Location, read: Callable[[str], dict[str, Any] | None]) -> ZarrNode | None:
    """Return the node in `folder`, if any. `read` gives a metadata file there by name, or None."""
    if (document := read(_V3)) is not None:
        return ZarrNode(folder, {_V3: document})
    for name in (".zarray", ".zgroup"):
        if (document := read(name)) is not None:
            return ZarrNode(folder, {name: document, ".zattrs": read(".zattrs") or {}})
    return None


def read_node(folder: Location) -> ZarrNode | None:
    """Read the node in `folder`. The result is None if it has no metadata that can be read."""
    return parse_node(folder, lambda name: (folder / name).read_json() or None)


def read_enclosing(location: Location) -> list[ZarrNode]:
    """Read the nodes that hold `location`, nearest first. Folders not yet made are skipped."""
    nodes = []
    with suppress(PermissionError):  # A user may have access to one prefix of a bucket alone.
        for folder in dropwhile(lambda folder: not folder.exists(), location.parents()):
            if (node := read_node(folder)) is None:
                break
            nodes.append(node)
    return nodes


def is_in_anndata(location: Location) -> bool:
    """Whether one of the groups that hold `location` is an AnnData."""
    return any(each.encoding == "anndata" for each in read_enclosing(location))


def find_index(table: Location) -> ZarrNode | None:
    """Find the array of a dataframe's index, which may have a group around it."""
    frame = read_node(table)
    index = table / str(frame and frame.attributes.get("_index"))
    return read_node(index / "values") or read_node(index)
