"""What is at a job's output path already, and whether the job may write there."""

from __future__ import annotations

import os
from collections.abc import Iterable

from outcore.base.errors import FormatError, IntegrityError, InvalidArgumentError, OutputExistsError
from outcore.scheduling.jobs.identity import Identity, digest, what_changed
from outcore.scheduling.jobs.outputs import Output
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.location import Location
from outcore.storage.formats.zarr.files import METADATA_NAMES
from outcore.storage.source import Data
from outcore.storage.tiles import metadata
from outcore.storage.tiles.store import METADATA, TileStore


def own_result(output: Output, identity: Identity, overwrite: bool) -> TileStore | bool:
    """The job's finished store; True for its result in another format; False if it is to be made.

    Raises if something is in the way.
    """
    location = output.location.resolve()
    if not location.exists() or _is_empty_folder(location):
        return False
    if output.is_marked(digest(identity)):
        return True
    store, cause = None, ""
    try:
        store = metadata.open_store(output.array) if location.is_folder() else None
    except (IntegrityError, FormatError) as error:
        cause = f" ({error})"
    if store is not None and (origin := store.notes.get("job")):
        if origin["id"] == digest(identity):
            return store
        cause = f" ({what_changed(origin['identity'], identity)})"
    _check_replaceable(output)
    if not overwrite:
        raise OutputExistsError(
            f"{output.location} exists and is not this job's result{cause}; pass overwrite=True "
            "(--overwrite) to replace it, or use another path"
        )
    return False


def _is_empty_folder(location: Location) -> bool:
    if not location.is_folder():
        return False
    if isinstance(location, LocalLocation):
        return not location.children()
    # Some object stores go on listing the folders of deleted objects for a while.
    return not (location / METADATA).exists() and not location.files()


def _check_replaceable(output: Output) -> None:
    location = output.location
    if not location.is_folder():
        if isinstance(location, LocalLocation) and not os.path.isfile(location.path):
            raise OutputExistsError(f"{location} is not a regular file; use another path")
        return
    names = set(location.children())
    if not names & set(METADATA_NAMES):
        raise OutputExistsError(
            f"{location} is a folder that holds no Zarr metadata, so outcore will not replace "
            "it; remove it yourself, or use another path"
        )
    if output.key and not _is_array(location):
        others = sorted(name for name in names - {output.key} if (location / name).is_folder())
        if others:
            raise OutputExistsError(
                f"{location} also holds {others[0]}, and saving with key= replaces the whole "
                f"group; to add to the group, save to {output.array} without key="
            )


def check_outside(inputs: Iterable[Data], output: Location) -> None:
    """An output may replace an input, or lie beside it in a group, but may not be inside it."""
    for data in inputs:
        if data.location is None:
            continue
        root, folder = data.location.resolve(), output.resolve()
        while folder.path.startswith(f"{root.path}/"):
            folder = folder.parent
            if data.label == str(data.location) or _is_array(folder):
                raise InvalidArgumentError(
                    f"save: {output} is inside the input {data.label}, and inputs are never "
                    "written to; use another path"
                )


def check_report_outside(report: Location, output: Location) -> None:
    if f"{report.resolve().path}/".startswith(f"{output.resolve().path}/"):
        raise InvalidArgumentError(
            f"save: the report {report} would be written over the output; give another path"
        )


def _is_array(folder: Location) -> bool:
    try:
        document = metadata.read_document(folder) or {}
    except (IntegrityError, FormatError):
        return False
    return document.get("node_type") == "array" or (folder / ".zarray").exists()
