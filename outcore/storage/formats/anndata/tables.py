"""The tables `obs` and `var` of an AnnData that `save` makes, and of one that is in its way."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from outcore.base.errors import InvalidArgumentError
from outcore.base.extras import require
from outcore.base.regions import Shape, split
from outcore.storage.files.location import Location
from outcore.storage.formats.annotations import Annotations
from outcore.storage.formats.zarr.files import FolderFiles
from outcore.storage.formats.zarr.nodes import ZarrNode, find_index, read_node

TABLES = "obs", "var"
_NAMES_AT_ONCE = 2**15
_FRAME = {"encoding-type": "dataframe", "encoding-version": "0.2.0"}
_TEXTS = {"encoding-type": "string-array", "encoding-version": "0.2.0"}


def annotate_for_anndata(shape: Shape, obs: Any, var: Any) -> Annotations:
    """Check the tables of a new AnnData whose X has this `shape`. Either may be None."""
    anndata = require("anndata", "anndata", "save with obs or var")
    import zarr

    files: dict[str, Any] = {}
    root, given = zarr.create_group(zarr.storage.MemoryStore(files)), {"obs": obs, "var": var}
    try:
        if len(shape) != 2:
            raise ValueError("X must be a matrix")
        anndata.io.write_elem(root, "/", anndata.AnnData(), dataset_kwargs={"shards": None})
        for (name, table), size in zip(given.items(), shape, strict=True):
            if table is None:
                _write_numbered(root, name, size)
                continue
            frame = getattr(anndata.AnnData(**{name: copy.copy(table)}), name)
            if len(frame) != size:
                raise ValueError(f"{name} has {len(frame)} rows")
            anndata.io.write_elem(
                root, name, frame, dataset_kwargs={"chunks": (_NAMES_AT_ONCE,), "shards": None}
            )
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InvalidArgumentError(
            f"save: obs and var do not describe the shape {shape} ({error}); give data frames "
            "with a row for each row and for each column"
        ) from None
    numbered = tuple(name for name, table in given.items() if table is None)
    contents = {name: content.to_bytes() for name, content in files.items()}
    return Annotations(files=contents, is_anndata=True, numbered=numbered)


def _write_numbered(root: Any, name: str, size: int) -> None:
    """Name the rows "0", "1" and so on, as AnnData would, without holding all those texts."""
    attributes = {"column-order": [], "_index": "_index", **_FRAME}
    frame = root.create_group(name, overwrite=True, attributes=attributes)
    chunk = max(1, min(size, _NAMES_AT_ONCE))
    index = frame.create_array(
        "_index", shape=(size,), dtype=str, chunks=(chunk,), attributes=_TEXTS
    )
    for rows in split(range(size), chunk):
        index[rows.start : rows.stop] = np.arange(rows.start, rows.stop).astype(index.dtype)


def holds_tables(location: Location, annotations: Annotations) -> bool:
    """Whether there is an AnnData at `location` whose tables are just those of `annotations`."""
    if (root := read_node(location)) is None or root.encoding != "anndata":
        return False
    ours = {name for name in annotations.files if name.partition("/")[0] in TABLES}
    theirs = {f"{table}/{name}" for table in TABLES for name in (location / table).files()}
    return ours == theirs and all(
        (location / name).read_bytes() == annotations.files[name] for name in ours
    )


def list_unreplaced(root: ZarrNode, annotations: Annotations) -> list[str]:
    """Name what an AnnData holds that a new one with these `annotations` would not replace."""
    lost = []
    for name, member in root.read_members().items():
        if name in annotations.numbered:
            is_lost = not _is_numbered(member)
        elif member.encoding == "dict":
            is_lost = any((member.location / n).is_folder() for n in member.location.children())
        else:
            is_lost = name not in ("X", *TABLES) and member.encoding != "null"
        lost += [name] * is_lost
    return lost


def _is_numbered(table: ZarrNode) -> bool:
    if table.attributes.get("column-order") != []:
        return False
    names = read_row_names(table.location, _NAMES_AT_ONCE)
    return names == list(map(str, range(len(names))))


def read_row_names(table: Location, most: int | None = None) -> list[Any]:
    """Read the index of a table, or its first `most` names."""
    from outcore.storage.formats.zarr.adapter import open_array

    if (index := find_index(table)) is None:
        return []
    return open_array(FolderFiles(index.location), "", index.version)[:most].tolist()
