"""The endings of tables' files, and finding columns by name."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType
from typing import Any
from urllib.parse import unquote

from outcore.base.errors import FormatError, InvalidArgumentError
from outcore.base.extras import require
from outcore.storage.files.location import ZARR_METADATA_NAMES, Location

PARQUET_SUFFIXES = ".parquet", ".pq", ".parq"
TEXT_SUFFIXES = ".csv", ".tsv", ".csv.gz", ".tsv.gz"
_MOST_SHOWN = 20


def import_arrow(part: str = "") -> ModuleType:
    """Import pyarrow, or a part of it such as ".parquet"."""
    return require(f"pyarrow{part}", "tables", "A Parquet or CSV table")


def release_arrow_memory() -> None:
    """Give back what Arrow has freed. Its allocator would keep tens of MiB."""
    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()


def is_zarr(location: Location) -> bool:
    """Whether this is a Zarr folder, whatever its name."""
    return location.is_folder() and any((location / name).exists() for name in ZARR_METADATA_NAMES)


def read_partition(file: Location) -> dict[str, str | None]:
    """Return the columns that folders such as year=2024 give to all the rows of a file."""
    pairs = (part.split("=", 1) for part in str(file.parent).split("/") if "=" in part)
    return {
        unquote(name): None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text)
        for name, text in pairs
    }


def list_wanted(key: Any, op: str) -> list[str] | None:
    """Return the column names in a user's `key`, which may be None."""
    if key is None:
        return None
    names = [key] if isinstance(key, str) else list(key) if hasattr(key, "__iter__") else []
    if not names or not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"{op}: key is {key!r}; give a column's name, or a list of them")
    return list(map(str, names))


def fold_name(name: str) -> str:
    """Return the form in which a column's name is compared if no name matches exactly."""
    return name.strip().removeprefix("# ").casefold()


def show_names(names: Sequence[str]) -> str:
    """Return the first few names, for a message."""
    shown = (repr(name[:80]) for name in names[:_MOST_SHOWN])
    return ", ".join(shown) + ", ..." * (len(names) > _MOST_SHOWN)


def explain_absent(where: object, names: Sequence[str], name: str) -> InvalidArgumentError:
    """Return the error for a column that is not among `names`."""
    return InvalidArgumentError(
        f"{where} has no column {name!r}; its header has {show_names(names)}. Use one of those, "
        "or add a header"
    )


def find_columns(
    where: object, names: Sequence[str], wanted: Sequence[str] | None
) -> list[int | None]:
    """Return the position among `names` of each wanted column that is there, or of the only one."""
    if wanted is None:
        if len(names) != 1:
            raise InvalidArgumentError(
                f"{where} has the columns {show_names(names)}; choose with key (--key)"
            )
        return [0]
    exact, folded = defaultdict(list), defaultdict(list)
    for at, name in enumerate(names):
        exact[name].append(at)
        folded[fold_name(name)].append(at)
    positions: list[int | None] = []
    for name in wanted:
        if len(found := exact[name] or folded[fold_name(name)]) > 1:
            raise FormatError(f"{where} has {len(found)} columns called {name!r}; rename them")
        positions.append(found[0] if found else None)
    return positions
