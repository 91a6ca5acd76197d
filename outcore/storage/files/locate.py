"""Turning a user's path or URL into a location."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from outcore.base.errors import InvalidArgumentError, MissingFileError
from outcore.storage.files.http import HttpLocation
from outcore.storage.files.local import LocalLocation
from outcore.storage.files.location import Location
from outcore.storage.files.remote import AzureLocation, RemoteLocation
from outcore.storage.files.s3 import S3Location
from outcore.storage.files.sftp import SftpLocation

_BY_SCHEME: dict[str, type[RemoteLocation]] = {
    **dict.fromkeys(["http", "https"], HttpLocation),
    **dict.fromkeys(["s3", "s3a"], S3Location),
    **dict.fromkeys(["az", "abfs", "abfss"], AzureLocation),
    **dict.fromkeys(["sftp", "ssh"], SftpLocation),
}


def locate(
    path: Any, storage_options: Mapping[str, Any] | None = None, op: str = "outcore"
) -> Location:
    """Return the location that `path` names. A path becomes absolute, as workers run elsewhere."""
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise InvalidArgumentError(f"{op}: got {path!r} as a location; give a path or URL")
    text = os.fsdecode(path)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
        text = text[1:] if os.path.splitdrive(text[1:])[0] else text  # As in file:///C:/data.
    elif "://" in text:
        kind = _BY_SCHEME.get(text.partition("://")[0], RemoteLocation)
        return kind(text.rstrip("/"), dict(storage_options or {}))
    # To the system, `link/..` is the folder above the link's target, not the one that holds it.
    climbed, up, rest = os.path.expanduser(text).rpartition("/../")
    start = os.path.realpath(climbed + up) + "/" if up else ""
    return LocalLocation(os.path.abspath(start + rest))


def locate_all(
    paths: Any, storage_options: Mapping[str, Any] | None = None, op: str = "outcore"
) -> list[Location]:
    """Locate a path, each of a list, or all that match a pattern, in the order of their names."""
    if isinstance(paths, list | tuple) and paths:
        return [locate(each, storage_options, op) for each in paths]
    location = locate(paths, storage_options, op)
    # In a URL, a question mark starts a query.
    # Brackets alone make no pattern, or a missing "b[1].npy" would silently open "b1.npy".
    is_pattern = bool(
        set(os.fsdecode(paths)) & set("*?") if location.is_local else "*" in str(location)
    )
    if not is_pattern or location.exists():
        return [location]
    if not (found := location.list_matches()):
        raise MissingFileError(f"{location} does not exist, and matches no file; check the path")
    return found
