"""Finding a table's files, and its columns by name."""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any
from urllib.parse import unquote

from outcore.base.errors import FormatError, InvalidArgumentError, MissingFileError
from outcore.base.extras import require
from outcore.storage.files.location import Location
from outcore.storage.files.ranged_file import read_start

PARQUET_SUFFIXES = ".parquet", ".pq", ".parq"
TEXT_SUFFIXES = ".csv", ".tsv", ".csv.gz", ".tsv.gz"
_SUFFIXES = (*PARQUET_SUFFIXES, *TEXT_SUFFIXES)
_ZARR_MARKERS = "zarr.json", ".zarray", ".zgroup"
_PACKED = re.compile(r"(?i)\.([ct]sv|parquet)\.(bz2|xz|zst|zip|lz4|snappy|gzip)$|\.parquet\.gz$")
_MOST_SHOWN = 20


def import_arrow(part: str = "") -> ModuleType:
    """Import pyarrow, or a part of it such as ".parquet"."""
    return require(f"pyarrow{part}", "tables", "A Parquet or CSV table")


def is_zarr(location: Location) -> bool:
    """Whether this is a Zarr folder, whatever its name."""
    return location.is_folder() and any((location / name).exists() for name in _ZARR_MARKERS)


def is_table(location: Location) -> bool:
    """Whether this is named as a table, or is a folder of tables and not Zarr."""
    if not location.is_folder():
        return location.name.lower().endswith(_SUFFIXES) and location.exists()
    if is_zarr(location):
        return False
    return any(name.lower().endswith(_SUFFIXES) or "=" in name for name in location.children())


def is_parquet(file: Location) -> bool:
    """Whether a file is Parquet, by its name or else by its first bytes."""
    name = file.name.lower()
    if name.endswith(_SUFFIXES):
        return name.endswith(PARQUET_SUFFIXES)
    return read_start(file, 4) == b"PAR1"


def sort_naturally(locations: Sequence[Location]) -> list[Location]:
    """Sort by name with numbers as numbers, so that part.10 comes after part.9."""

    def split_numbers(location: Location) -> list[Any]:
        parts = re.split(r"([0-9]+)", location.path)
        return [int(part) if at % 2 else part for at, part in enumerate(parts)]

    return sorted(locations, key=split_numbers)


def list_files(location: Location) -> list[Location]:
    """List a folder's tables in order, without writers' markers. A file stands for itself."""
    if not location.resolve().exists():
        raise MissingFileError(f"{location} does not exist; check the path")
    if location.is_special():
        raise FormatError(f"{location} is a pipe or a device; save the table to a file first")
    if not location.is_folder():
        return [location]
    if (location / "_delta_log").exists():
        raise FormatError(
            f"{location} is a Delta table, whose folder also holds deleted rows; give a list of "
            "its current files"
        )
    names = (name for name in location.files() if not re.search(r"(^|/)[._]", name))
    # Hive and Athena give their files no ending.
    files = [location / name for name in names]
    for each in files:
        if _PACKED.search(each.name) and not is_parquet(each):
            raise FormatError(f"{each} is compressed in a way that is not read; decompress it")
    files = [each for each in files if each.name.lower().endswith(_SUFFIXES) or is_parquet(each)]
    if not files:
        raise FormatError(f"{location} holds no Parquet or CSV file; check the path")
    return sort_naturally(files)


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
    return name.strip().casefold()


def find_columns(where: object, names: Sequence[str], wanted: Sequence[str] | None) -> list[int]:
    """Return the position among `names` of each wanted column, or of the only one."""
    shown = ", ".join(map(repr, names[:_MOST_SHOWN])) + ", ..." * (len(names) > _MOST_SHOWN)
    if wanted is None:
        if len(names) != 1:
            raise InvalidArgumentError(f"{where} has the columns {shown}; choose with key (--key)")
        return [0]
    positions = []
    for name in wanted:
        found = [at for at, each in enumerate(names) if each == name]
        found = found or [at for at, each in enumerate(names) if fold_name(each) == fold_name(name)]
        if not found:
            raise InvalidArgumentError(
                f"{where} has no column {name!r}; its header has {shown}. Use one of those, or "
                "add a header"
            )
        if len(found) > 1:
            raise FormatError(f"{where} has {len(found)} columns called {name!r}; rename them")
        positions.append(found[0])
    return positions
