"""Opening tables, and describing the tables that `save` writes."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from outcore.api.tables.label_arrays import as_arrow, is_arrow
from outcore.base.errors import BudgetError, InvalidArgumentError, UnsupportedError
from outcore.base.units import MiB, format_bytes
from outcore.graph.core.node import Leaf, Node
from outcore.scheduling import computing
from outcore.scheduling.analyses import cache
from outcore.scheduling.identity.identify import digest
from outcore.scheduling.leases import Lease
from outcore.scheduling.options import Options
from outcore.scheduling.planning.budget import free_memory
from outcore.scheduling.session import Session
from outcore.scheduling.workspace import new_scratch, scratch_root
from outcore.storage.files.locate import locate, locate_all, locate_given
from outcore.storage.files.location import Location
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.tables.columns import Columns
from outcore.storage.formats.tables.files import is_parquet, list_files, list_matched
from outcore.storage.formats.tables.header import explain_other_format
from outcore.storage.formats.tables.labels import TableLabels
from outcore.storage.formats.tables.names import import_arrow, is_zarr, list_wanted
from outcore.storage.formats.tables.parquet import Table
from outcore.storage.formats.tables.text import Reading, import_text
from outcore.storage.formats.tables.write import Headings, LabelColumn, convert_labels
from outcore.storage.formats.writers import Destination
from outcore.storage.source import Source

# Loading Arrow and the parts of it that an import runs takes this much.
_ARROW_BYTES = 88 * MiB


def check_choice(op: str, name: str, value: Any, choices: Sequence[str]) -> None:
    """Refuse an argument that is neither None nor one of `choices`."""
    if value is not None and not (isinstance(value, str) and value in choices):
        shown = " or ".join(map(repr, choices))
        raise InvalidArgumentError(f"{op}: {name} is {value!r}; give {shown}")


def open_columns(
    path: Any,
    key: Any,
    decodes: bool,
    options: Options,
    blank_rows: str | None = None,
    exact: bool = True,
) -> Columns:
    """Open a column as a vector, or a list of columns as a matrix."""
    check_choice("open", "blank_rows", blank_rows, ("skip", "keep"))
    reading = Reading(blank_rows=blank_rows, exact=exact)
    table = _open_table(path, list_wanted(key, "open"), reading, options)
    columns = Columns(table, isinstance(key, str | None), decodes, exact)
    columns.searched = locate_given(path, options.storage_options)
    return columns


def open_labels(path: Any, key: Any, reading: Reading, options: Options) -> TableLabels:
    """Open a column or a list of columns as labels."""
    table = _open_table(path, list_wanted(key, "group_ids"), reading, options)
    labels = TableLabels(table, keeps_order=reading.compare != "text")
    labels.searched = locate_given(path, options.storage_options)
    return labels


def _open_table(path: Any, wanted: list[str] | None, reading: Reading, options: Options) -> Table:
    places = locate_all(path, options.storage_options, "open")
    given = places[0] if isinstance(path, list | tuple) else locate(path, options.storage_options)
    if given.path != places[0].path:
        files = list_matched(given, places)
    elif is_zarr(given):
        raise explain_other_format(given)
    else:
        files = [file for place in places for file in list_files(place)]
    if len(kinds := set(map(is_parquet, files))) > 1:
        raise InvalidArgumentError(
            f"{given} has both Parquet and text files; choose with a pattern such as *.parquet"
        )
    if kinds == {True}:
        return Table(places[0], files, wanted)
    return _import_once(files, wanted, reading, options)


def _find_import_room(file: Location, options: Options) -> int:
    """Return the bytes of the budget that are left for an import's buffers."""
    memory = options.memory or free_memory()
    room = memory - _ARROW_BYTES * ("pyarrow.csv" not in sys.modules)
    if room < MiB:
        raise BudgetError(
            f"{file}: importing text takes {format_bytes(memory - room + 8 * MiB)}, and the "
            f"memory budget is {format_bytes(memory)}; raise it"
        )
    return room


def _import_once(
    files: Sequence[Location], wanted: list[str] | None, reading: Reading, options: Options
) -> Table:
    """Import columns of text files into scratch, unless this process has them there already."""
    opened, root = list(map(OpenedFile.record, files)), scratch_root(options)
    name = digest("table", [(file.location.path, file) for file in opened], wanted, reading, root)
    if (kept := cache.get(name)) is not None and kept.location.exists():
        return kept
    room = _find_import_room(files[0], options)
    lease = Lease(scratch := new_scratch(options))
    scratch.claim()
    try:
        table = import_text(opened, wanted, reading, scratch.folder / "table", room)
    except BaseException:
        scratch.remove()
        raise
    table.lease = lease
    if table.untracked is None:
        size = sum(part.file.stat.size for part in table.parts)
        cache.put(name, table, size, root.free_bytes() / 4)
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
    is_column = is_arrow(given) or (hasattr(given, "isna") and given.ndim == 1)
    labels: Any = _convert_column(given) if is_column else _convert_sequence(given)
    own = (len(labels),) if is_column else labels.shape
    shape, kind = own if ids is None else ids.shape, labels.type if is_column else labels.dtype
    is_compound = kind.num_fields if is_column else kind.kind in "Vc"
    is_coded = ids is None or ids.dtype.kind in "iu"
    if shape != (rows,) or len(own) != 1 or is_compound or not is_coded:
        raise InvalidArgumentError(
            f"save: coords[{name!r}] has shape {shape} and dtype {kind}; give a label for "
            f"each of the {rows} rows, or the pair that group_ids returns for one column"
        )
    # The type of Python's objects must be chosen once, from all of them.
    is_typed = is_column or (kind.kind != "O" and not np.ma.is_masked(labels))
    return LabelColumn(labels if is_typed else convert_labels(labels), ids)


def _convert_column(given: Any) -> Any:
    try:
        return as_arrow(given)
    except (import_arrow().ArrowException, OverflowError) as error:
        raise UnsupportedError(f"save: {error}; give labels of one kind") from None


def _convert_sequence(given: Any) -> np.ndarray:
    labels = given if np.ma.is_masked(given) else np.asarray(given)
    # NumPy would turn a NaN among text into text, and round large integers beside a NaN.
    is_coerced = isinstance(given, list | tuple) and labels.dtype.kind in "USf"
    return np.array(given, object) if is_coerced else labels


def reopen_table(saved: Destination, is_text: bool, options: Options) -> Columns:
    """Open the tensor in a table that was just saved, whatever the file's name."""
    assert saved.headings is not None
    names = list(saved.headings.names)
    if is_text:
        table = _import_once(
            [saved.location], names, Reading(saved_dtype=saved.dtype.name), options
        )
    else:
        table = Table(saved.location, [saved.location], names)
    return Columns(table, len(saved.shape) == 1)
