"""The files of a Zarr hierarchy: in a folder or in a zip file, local or remote."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from outcore.base.errors import MissingFileError
from outcore.storage.files.archive import Archive
from outcore.storage.files.location import ZARR_METADATA_NAMES, Location, Stat
from outcore.storage.files.unchanged import OpenedFile, describe_unversioned
from outcore.storage.formats.groups import child_key


@dataclass(frozen=True)
class FolderFiles:
    """A hierarchy in a folder."""

    location: Location

    def read(self, name: str, part: slice = slice(None)) -> bytes | None:
        """A file's bytes, or None if there is no such file."""
        path = self.location / name
        try:
            if part == slice(None):
                return path.read_bytes()
            start = part.start or 0
            stop = 0 if start < 0 else path.stat().size if part.stop is None else part.stop
            with path.ranges() as file:
                return file.read(start, stop - start).tobytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def children(self, key: str) -> list[str]:
        """The names in the folder at `key`."""
        return self._below(key).children()

    def versions(self, key: str) -> object:
        """What changes when any file below `key` does."""
        files = sorted((name, *stat) for name, stat in self._list_files(key).items())
        return self._below(key).hash_address(), files

    def count_files(self, key: str) -> int:
        """The number of files below `key`, or a huge number if the server cannot list them."""
        return len(self._list_files(key)) or 2**63

    def find_untracked(self, key: str) -> str | None:
        """Why `versions` may miss a change, if it may."""
        if self.location.is_local:
            return None
        if not (stats := self._list_files(key).values()):
            return f"the server does not list the chunks of {self.location}"
        is_versioned = all(stat.version != "" for stat in stats)
        return None if is_versioned else describe_unversioned(self.location)

    def _list_files(self, key: str) -> dict[str, Stat]:
        folder = self._below(key)
        return dict(_walk(folder.path, "")) if folder.is_local else folder.files()

    def check_unchanged(self) -> None:
        """A folder has no version of its own: each array checks its metadata."""

    def _below(self, key: str) -> Location:
        return self.location / key if key else self.location


def _walk(
    folder: str, prefix: str, above: tuple[str, ...] = (), real: str = ""
) -> Iterator[tuple[str, Stat]]:
    """List every file below a folder. Links to folders are followed, as reading follows them."""
    if (real := real or os.path.realpath(folder)) in above:
        return
    for entry in list(os.scandir(folder)):
        if entry.is_dir():
            # Resolving a path is slow, and needed only for a link. Windows has other kinds too.
            below = "" if entry.is_symlink() or os.name == "nt" else os.path.join(real, entry.name)
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real), below)
        elif entry.is_file():
            with suppress(FileNotFoundError):
                status = entry.stat()  # The modification time can be put back; the other cannot.
                times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
                yield prefix + entry.name, Stat(status.st_size, times)
        elif entry.is_symlink():
            raise MissingFileError(
                f"{entry.path} is a link to {os.readlink(entry.path)}, which does not exist, so "
                "its chunks would read as the fill value; restore the target, or remove the link"
            )


class ZippedFiles:
    """A hierarchy in a zip file. It has the same methods as `FolderFiles`."""

    def __init__(self, location: Location) -> None:
        self.location, self.archive = location, Archive(OpenedFile.record(location))
        # Zipping a folder, and not its contents, puts its name before every member's.
        names = (name.rpartition("/") for name in self.archive.members)
        folders = [folder for folder, _, name in names if name in ZARR_METADATA_NAMES]
        root = min(folders, key=len, default="")
        inside = all(f"{folder}/".startswith(f"{root}/") for folder in folders)
        self.root = root if inside else ""

    def read(self, name: str, part: slice = slice(None)) -> bytes | None:
        name = child_key(self.root, name)
        return self.archive.read(name, part) if name in self.archive.members else None

    def children(self, key: str) -> list[str]:
        prefix = child_key(self.root, child_key(key, ""))
        below = (name[len(prefix) :] for name in self.archive.members if name.startswith(prefix))
        return sorted({name.partition("/")[0] for name in below})

    def versions(self, key: str) -> object:
        return self.archive.file.fingerprint(), key

    def count_files(self, key: str) -> int:
        prefix = child_key(self.root, child_key(key, ""))
        return sum(name.startswith(prefix) for name in self.archive.members)

    def find_untracked(self, key: str) -> str | None:
        return self.archive.file.untracked

    def check_unchanged(self) -> None:
        self.archive.file.check()


ZarrFiles = FolderFiles | ZippedFiles
