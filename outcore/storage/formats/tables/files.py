"""Finding the files of a table, given a file, a folder, a pattern or a list."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any

from outcore.base.errors import FormatError, MissingFileError
from outcore.storage.files.location import Location
from outcore.storage.files.ranged_file import read_start
from outcore.storage.formats.tables.names import PARQUET_SUFFIXES, TEXT_SUFFIXES, is_zarr

_SUFFIXES = (*PARQUET_SUFFIXES, *TEXT_SUFFIXES)
_PACKED = re.compile(
    r"(?i)\.([ct]sv|parquet)\.(bz2|xz|zst|zip|lz4|snappy|gzip|deflate)$|\.parquet\.gz$"
)
# Writers keep their markers and unfinished files under such names. `_k=1` is a partition.
_HIDDEN = re.compile(r"(^|/)(\.|(_[^/=]*|lost\+found)(/|$))")
_MOST_PROBED = 16
# These formats leave dead files beside live ones, and only their logs say which are which.
_LOG_FOLDERS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "a Spark stream's output",
}
_LOG_FILES = {
    "metadata": (r"\.metadata\.json", "an Iceberg table"),
    "snapshot": (r"^snapshot-\d+$", "a Paimon table"),
}
_LOGGED_NAMES = {
    r"/ducklake-[0-9a-f-]{36}[^/]*$": "a DuckLake table",
    r"/(delete_)?delta_\d{7,}_\d{7,}[^/]*/[^/]*$": "a transactional Hive table",
}


def is_table(places: Sequence[Location], key: Any) -> bool:
    """Whether these files or folders hold a table, and not an array that `key` may name."""
    named = (each for each in places if each.name.lower().endswith(_SUFFIXES))
    visible = (each for each in places if not _HIDDEN.search(each.name))
    place = next(named, None) or next(visible, places[0])
    if not place.is_folder():
        if place.name.lower().endswith(_SUFFIXES):
            return place.exists()
        return "." not in place.name and _is_parquet_file(place)
    if is_zarr(place) or (isinstance(key, str) and is_zarr(place / key)):
        return False
    return any(islice(_probe(place), _MOST_PROBED))


def _probe(folder: Location) -> Iterator[bool]:
    """Yield, for each file or folder that is looked at, whether it shows a table."""
    names = [name for name in folder.children() if not _HIDDEN.search(name)]
    yield any(name.lower().endswith(_SUFFIXES) or "=" in name for name in names)
    for child in (folder / name for name in names):
        if not child.is_folder():
            yield _is_parquet_file(child)
        elif not is_zarr(child):
            yield from _probe(child)


def _is_parquet_file(place: Location) -> bool:
    return place.resolve().exists() and not place.is_special() and is_parquet(place)


def is_parquet(file: Location) -> bool:
    """Whether a file is Parquet, by its name or else by its first bytes."""
    name = file.name.lower()
    if name.endswith(_SUFFIXES):
        return name.endswith(PARQUET_SUFFIXES)
    return read_start(file, 4) == b"PAR1"


def _is_part(file: Location) -> bool:
    # Hive and Athena give their files no ending.
    return file.name.lower().endswith(_SUFFIXES) or is_parquet(file)


def list_files(place: Location) -> list[Location]:
    """List a folder's tables in order, without writers' markers. A file stands for itself."""
    if not place.is_folder():
        return [_check_file(place)]
    return _finish(place, _select_parts(_walk(place, {})))


def list_matched(pattern: Location, matches: Sequence[Location]) -> list[Location]:
    """List in order the tables that a pattern has matched, or that lie in the folders it has."""
    levels = str(pattern).split("/")
    depth = len(list(takewhile(lambda level: not set(level) & set("*?["), levels)))
    is_explicit = any(_HIDDEN.search(level) for level in levels[depth:])
    takes_any_ending = levels[-1].endswith("*")
    files: dict[str, Location] = {}
    found: dict[str, Location] = {}
    folders: set[str] = set()
    # `t/**` matches `t/` too.
    for match in (each if each.name else each.parent for each in matches):
        *above, name = str(match).split("/")[depth:] or [""]
        # `*.csv` asks for `_a.csv`, but `*` does not ask for `_SUCCESS`.
        judged = above + [name] * (takes_any_ending or name.startswith("."))
        if not is_explicit and _HIDDEN.search("/".join(judged)):
            continue
        if not match.is_folder():
            files[match.path] = _check_file(match)
            continue
        if match.parent.path not in folders:
            found |= {each.path: each for each in _walk(match, {})}
        folders.add(match.path)
    if not takes_any_ending:
        return _finish(pattern, [*files.values(), *_select_parts(_omit(found, files))])
    # A pattern may also match text files that have no ending.
    return _finish(pattern, _select_parts(list((found | files).values())) or [*files.values()])


def _omit(found: dict[str, Location], others: dict[str, Location]) -> list[Location]:
    return [file for path, file in found.items() if path not in others]


def _check_file(file: Location) -> Location:
    if not file.resolve().exists():
        raise MissingFileError(f"{file} does not exist; check the path")
    if file.is_special():
        raise FormatError(f"{file} is a pipe or a device; save the table to a file first")
    return file


def _walk(folder: Location, seen: dict[str, Location]) -> list[Location]:
    """List the files below a folder. Links are followed, and what cannot be listed is an error."""
    if not folder.is_local:
        return [folder / name for name in folder.files() if not _HIDDEN.search(name)]
    _check_once(folder, seen)
    files = []
    for child in (folder / name for name in folder.children() if not _HIDDEN.search(name)):
        files += _walk(child, seen) if child.is_folder() else [_check_file(child)]
    return files


def _check_once(place: Location, seen: dict[str, Location]) -> None:
    if (first := seen.setdefault(place.resolve().path, place)) is not place:
        raise FormatError(
            f"{first} and {place} are the same through a link, so their rows would be repeated; "
            "remove the link, or give a list of the files"
        )


def _select_parts(files: Sequence[Location]) -> list[Location]:
    for each in files:
        if _PACKED.search(each.name) and not is_parquet(each):
            raise FormatError(f"{each} is compressed in a way that is not read; decompress it")
    return list(filter(_is_part, files))


def _finish(place: Location, files: list[Location]) -> list[Location]:
    if not files:
        raise FormatError(f"{place} holds no Parquet or CSV file; check the path")
    seen: dict[str, Location] = {}
    for file in files:
        _check_once(file, seen)
    for where, kind in _find_logs([file.resolve() for file in files]):
        raise FormatError(
            f"{where} belongs to {kind}, whose folders also hold deleted or unfinished rows; ask "
            "its own library for the current rows and save those as Parquet, or give a list of "
            "the files that are current"
        )
    return sorted(files, key=_split_numbers)


def _find_logs(files: Sequence[Location]) -> Iterator[tuple[Location, str]]:
    for pattern, kind in _LOGGED_NAMES.items():
        yield from ((file, kind) for file in files if re.search(pattern, str(file)))
    parents = {file.parent.path: file.parent for file in files}.values()
    folders = {each.path: each for parent in parents for each in (parent, *parent.parents())}
    for folder in (each for each in folders.values() if "=" not in each.name):
        # A login need not reach the folders above its own.
        with suppress(PermissionError):
            for name, kind in _LOG_FOLDERS.items():
                if (folder / name).is_folder():
                    yield folder, kind
            for name, (pattern, kind) in _LOG_FILES.items():
                if any(re.search(pattern, each) for each in (folder / name).children()):
                    yield folder, kind


def _split_numbers(location: Location) -> list[Any]:
    """Return a key that sorts part.10 after part.9."""
    parts = re.split(r"([0-9]+)", location.path)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]
