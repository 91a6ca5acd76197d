"""The other files and the compression plugins that an HDF5 dataset needs.

HDF5 reads a missing source of a virtual dataset as fill values, with no error. It also looks for
relative names in the working folder, which can change. So outcore finds each file itself.
"""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from typing import Any

from outcore.base.errors import FormatError, InputChangedError, MissingFileError, UnsupportedError
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.unchanged import OpenedFile

_DEEPEST = 16  # A longer chain of virtual datasets is taken for a cycle, on which HDF5 crashes.


class Parts:
    """What reading `dataset` takes besides the file that was opened."""

    def __init__(self, dataset: Any, opened: Any, label: str, is_local: bool) -> None:
        self.label, self.is_local = label, is_local
        self.files: dict[tuple[str, ...], OpenedFile] = {}  # The keys are the paths to try.
        self.targets: list[str] = []  # These are the names at which links to other files end.
        self.filters: set[int] = set()
        self.untracked: str | None = None
        self._add_dataset(dataset, opened, 0)

    def fingerprint(self) -> list[Any]:
        """What changes when any of the other files does. It is empty if there are none."""
        self.check()
        files = self.files.values()
        return [*((file.location.path, file.fingerprint()) for file in files), *self.targets]

    def check(self) -> None:
        """Raise unless HDF5 would now find the same files, unchanged."""
        for paths, file in self.files.items():
            file.check()
            if _find_first(paths) != file.location.path:
                raise InputChangedError(
                    f"{self.label} refers to {file.location} by a relative name, which does not "
                    f"lead there from {os.getcwd()}; store an absolute name in the HDF5 file"
                )

    def load_filters(self) -> list[int]:
        """Import hdf5plugin if it is needed and installed. Return the filters still missing."""
        from h5py import h5z

        if not all(map(h5z.filter_avail, self.filters)):
            with suppress(ImportError):
                import hdf5plugin  # noqa: F401
        return sorted(each for each in self.filters if not h5z.filter_avail(each))

    def _add_dataset(self, dataset: Any, opened: Any, depth: int) -> None:
        if depth > _DEEPEST:
            raise FormatError(f"{self.label} is a virtual dataset made of itself; write it again")
        if dataset.file.filename != opened.filename:
            self._add_file((dataset.file.filename,))
            self.targets.append(dataset.name)
        if dataset.file.mode != "r":
            self.untracked = f"{self.label} is open for writing in this process"
        creation, access = dataset.id.get_create_plist(), dataset.id.get_access_plist()
        self.filters |= {creation.get_filter(at)[0] for at in range(creation.get_nfilters())}
        for name, _, _ in dataset.external or ():
            self._add_file((os.path.join(os.fsdecode(access.get_efile_prefix()), name),))
        sources = range(creation.get_virtual_count() if dataset.is_virtual else 0)
        names = {
            (creation.get_virtual_filename(i), creation.get_virtual_dsetname(i)) for i in sources
        }
        for name, key in sorted(names):
            if "%b" in f"{name} {key}".replace("%%", ""):
                self.untracked = f"{self.label} is made of whichever files match {name!r}"
            else:
                self._add_source(dataset, name.replace("%%", "%"), key.replace("%%", "%"), depth)

    def _add_source(self, dataset: Any, name: str, key: str, depth: int) -> None:
        import h5py

        with ExitStack() as stack:
            file = dataset.file
            if name != ".":
                path = self._add_file(_list_candidates(dataset, name))
                file = stack.enter_context(h5py.File(path, "r"))
            if not isinstance(source := file.get(key), h5py.Dataset):
                raise FormatError(
                    f"{self.label} is made of the dataset {key!r} of {file.filename}, which has "
                    "no such dataset; restore it"
                )
            self._add_dataset(source, file, depth + 1)

    def _add_file(self, paths: tuple[str, ...]) -> str:
        if not self.is_local:
            raise UnsupportedError(
                f"{self.label} keeps its values in another file, which HDF5 cannot reach through "
                "a URL; copy the files to a disk, or open that file itself"
            )
        if (path := _find_first(paths)) is None:
            raise MissingFileError(
                f"{self.label} keeps values in {paths[0]}, which does not exist; restore that file"
            )
        self.files[paths] = OpenedFile.record(LocalLocation(path))
        return path


def _list_candidates(dataset: Any, name: str) -> tuple[str, ...]:
    """The paths at which HDF5 looks for a source of a virtual dataset, in its order."""
    absolute, name = ([name], os.path.basename(name)) if os.path.isabs(name) else ([], name)
    prefix = os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())
    prefixes = filter(None, [*os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep), prefix])
    parent = dataset.file.filename
    folders = *prefixes, os.path.dirname(parent), "", os.path.dirname(os.path.realpath(parent))
    return *absolute, *(os.path.join(folder, name) for folder in folders)


def _find_first(paths: tuple[str, ...]) -> str | None:
    found = next(filter(os.path.isfile, paths), None)
    return found if found is None or os.path.isabs(found) else os.path.join(os.getcwd(), found)
