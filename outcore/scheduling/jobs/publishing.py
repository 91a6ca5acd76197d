"""Moving a finished output into place, in steps that can be repeated after a crash."""

from __future__ import annotations

import os

from outcore.scheduling.jobs.identity import digest
from outcore.storage.files.location import Location
from outcore.storage.files.remote import RemoteLocation
from outcore.storage.formats.zarr.files import METADATA_NAMES


def occupant(output: Location) -> str | None:
    """A name for what is at `output` now, or None if nothing there counts as finished."""
    if not output.exists():
        return None
    if not isinstance(output, RemoteLocation) or not output.is_folder():
        return digest(tuple(output.stat()))
    documents = [output / name for name in METADATA_NAMES if (output / name).exists()]
    return digest([each.read_bytes() for each in documents]) if documents else None


def move_into_place(
    finished: Location, output: Location, replaces: str | None, old: Location
) -> bool:
    """Say whether `output` is now the result. Only the occupant `replaces` gives way, to `old`."""
    if not finished.exists():
        return True
    present = occupant(output)
    if present not in (None, replaces):
        return isinstance(finished, RemoteLocation) and present == occupant(finished)
    if isinstance(finished, RemoteLocation):
        assert isinstance(output, RemoteLocation)
        _copy_store(finished, output)
        return True
    if output.exists() and (output.is_folder() or finished.is_folder()):
        os.rename(output.path, old.path)
    os.replace(finished.path, output.path)
    return True


def _copy_store(finished: RemoteLocation, output: RemoteLocation) -> None:
    """An object store cannot rename, so metadata, which marks a store finished, is copied last."""
    names = list(finished.files())
    for name in sorted(filter(_is_metadata, output.files()), key=len):
        (output / name).remove()
    output.remove()
    finished.copy_to(output, [name for name in names if not _is_metadata(name)])
    for name in sorted(filter(_is_metadata, names), key=len, reverse=True):
        finished.copy_to(output, [name])


def _is_metadata(name: str) -> bool:
    return name.rpartition("/")[2] in METADATA_NAMES
