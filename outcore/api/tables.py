"""Opening tables, and describing the tables that `save` writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from outcore.base.errors import InvalidArgumentError
from outcore.graph.core.node import Leaf, Node
from outcore.scheduling import computing
from outcore.scheduling.analyses import shelf
from outcore.scheduling.identity.identify import digest
from outcore.scheduling.leases import Lease
from outcore.scheduling.options import Options
from outcore.scheduling.session import Session
from outcore.scheduling.workspace import new_scratch, scratch_root
from outcore.storage.files.locate import locate_all
from outcore.storage.files.location import Location
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.tables.columns import Columns
from outcore.storage.formats.tables.labels import TableLabels
from outcore.storage.formats.tables.names import is_parquet, list_files, list_wanted, sort_naturally
from outcore.storage.formats.tables.parquet import Table
from outcore.storage.formats.tables.text import LABEL_TYPES, NUMBER_TYPES, import_text
from outcore.storage.formats.tables.write import Headings, LabelColumn, protect_names
from outcore.storage.formats.writers import Destination
from outcore.storage.source import Source


def open_columns(path: Any, key: Any, decodes: bool, options: Options) -> Columns:
    """Open a column as a vector, or a list of columns as a matrix."""
    table = _open_table(path, list_wanted(key, "open"), NUMBER_TYPES, options)
    return Columns(table, isinstance(key, str | None), decodes)


def open_labels(path: Any, key: Any, options: Options) -> TableLabels:
    """Open a column or a list of columns as labels."""
    return TableLabels(_open_table(path, list_wanted(key, "group_ids"), LABEL_TYPES, options))


def _open_table(
    path: Any, wanted: list[str] | None, types: Sequence[str], options: Options
) -> Table:
    places = locate_all(path, options.storage_options, "open")
    places = places if isinstance(path, list | tuple) else sort_naturally(places)
    files = [file for place in places for file in list_files(place)]
    if len(kinds := set(map(is_parquet, files))) > 1:
        raise InvalidArgumentError(
            f"{places[0]} has both Parquet and text files; choose with a pattern such as *.parquet"
        )
    if kinds == {True}:
        return Table(places[0], files, wanted)
    return _import_once(files, wanted, types, options)


def _import_once(
    files: Sequence[Location], wanted: list[str] | None, types: Sequence[str], options: Options
) -> Table:
    """Import columns of text files into scratch, unless this process has them there already."""
    opened, root = list(map(OpenedFile.record, files)), scratch_root(options)
    name = digest("table", [(file.location.path, file) for file in opened], wanted, types, root)
    if (kept := shelf.get(name)) is not None and kept.location.exists():
        return kept
    lease = Lease(scratch := new_scratch(options))
    scratch.claim()
    try:
        table = import_text(opened, wanted, types, scratch.folder / "table")
    except BaseException:
        scratch.remove()
        raise
    table.lease = lease
    if table.doubt is None:
        size = sum(part.file.stat.size for part in table.parts)
        shelf.put(name, table, size, root.free_bytes() / 4)
    return table


def as_source(vector: Node, session: Session, needs_file: bool = False) -> Source:
    """Return data that has the values of `vector`, which is computed into scratch if need be."""
    data = vector.data if isinstance(vector, Leaf) else None
    if isinstance(data, Source) and (data.location or (data.is_resident and not needs_file)):
        return data
    return computing.persist(session, [vector])[0]


def describe_headings(root: Node, key: Any, coords: Any, session: Session) -> Headings:
    """Check the names that `key` gives to a tensor's columns, and the labels in `coords`."""
    names = list_wanted(key, "save") or ["values"]
    if root.ndim not in (1, 2) or root.shape[1:] == (0,):
        raise InvalidArgumentError(
            f"save: a table holds a vector or a matrix, and the shape is {root.shape}; reshape it"
        )
    if root.ndim == 2 and isinstance(key, str | None):
        names = [f"{names[0]}_{at}" for at in range(root.shape[1])]
    if len(names) != (root.shape[1] if root.ndim == 2 else 1):
        raise InvalidArgumentError(
            f"save: key has {len(names)} names, and the shape is {root.shape}; name each column"
        )
    if not isinstance(coords, Mapping | None):
        raise InvalidArgumentError("save: a table's coords map each column's name to its labels")
    labels = {
        str(name): _check_labels(name, given, root.shape[0], session)
        for name, given in (coords or {}).items()
    }
    if len({*names, *labels}) < len(names) + len(labels):
        raise InvalidArgumentError(
            f"save: the columns would be {[*labels, *names]}; give each a name of its own"
        )
    return Headings(tuple(names), labels)


def _check_labels(name: str, given: Any, rows: int, session: Session) -> LabelColumn:
    ids = None
    if isinstance(given, tuple) and len(given) == 2 and hasattr(given[0], "_node"):
        ids, given = as_source(given[0]._node, session), given[1]
    labels = np.asarray(given)
    shape = labels.shape if ids is None else ids.shape
    is_coded = ids is None or ids.dtype.kind in "iu"
    if shape != (rows,) or labels.ndim != 1 or labels.dtype.kind in "Vc" or not is_coded:
        raise InvalidArgumentError(
            f"save: coords[{name!r}] has shape {shape} and dtype {labels.dtype}; give a label for "
            f"each of the {rows} rows, or the pair that group_ids returns for one column"
        )
    return LabelColumn(labels, ids)


def reopen_table(saved: Destination, is_text: bool, options: Options) -> Columns:
    """Open the tensor in a table that was just saved, whatever the file's name."""
    assert saved.headings is not None
    names = list(saved.headings.names)
    if is_text:
        table = _import_once([saved.location], protect_names(names), [saved.dtype.name], options)
    else:
        table = Table(saved.location, [saved.location], names)
    return Columns(table, len(saved.shape) == 1)
