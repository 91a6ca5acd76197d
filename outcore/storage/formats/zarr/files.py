"""The files of a Zarr hierarchy: in a folder or in a zip file, local or remote."""

from __future__ import annotations

from dataclasses import dataclass

from outcore.storage.files.archive import Archive
from outcore.storage.files.location import Location
from outcore.storage.files.remote import RemoteLocation
from outcore.storage.formats.groups import child_key

METADATA_NAMES = ("zarr.json", ".zarray", ".zgroup")


@dataclass(frozen=True)
class FolderFiles:
    location: Location

    def read(self, name: str, part: slice = slice(None)) -> bytes | None:
        """A file's bytes, or None if there is no such file."""
        path = self.location / name
        try:
            if isinstance(path, RemoteLocation):
                with path.filesystem() as (filesystem, inside):  # one request, not two
                    return filesystem.cat_file(inside, start=part.start, end=part.stop)
            if part == slice(None):
                return path.read_bytes()
            start = part.start or 0
            stop = 0 if start < 0 else path.stat().size if part.stop is None else part.stop
            with path.ranges() as file:
                return file.read(start, stop - start).tobytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def children(self, key: str) -> list[str]:
        return self._below(key).children()

    def versions(self, key: str) -> object:
        """What changes when any file below `key` does."""
        return sorted((name, *stat) for name, stat in self._below(key).files().items())

    def check_unchanged(self) -> None:
        """A folder has no version of its own: each array checks its metadata."""

    def _below(self, key: str) -> Location:
        return self.location / key if key else self.location


class ZippedFiles:
    def __init__(self, location: Location) -> None:
        self.location, self.archive = location, Archive(location, location.stat())
        # Zipping a folder, and not its contents, puts its name before every member's.
        names = (name.rpartition("/") for name in self.archive.members)
        folders = [folder for folder, _, name in names if name in METADATA_NAMES]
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
        return tuple(self.archive.stat), key

    def check_unchanged(self) -> None:
        self.archive.check_unchanged()


ZarrFiles = FolderFiles | ZippedFiles
