"""Turning a user's path or URL into a location."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from outcore.base.errors import InvalidArgumentError, MissingFileError
from outcore.storage.files.gcs import GcsLocation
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
    **dict.fromkeys(["gs", "gcs"], GcsLocation),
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
        return _locate_url(text, dict(storage_options or {}), op)
    # To the system, `link/..` is the folder above the link's target, not the one that holds it.
    climbed, up, rest = os.path.expanduser(text).rpartition("/../")
    start = os.path.realpath(climbed + up) + "/" if up else ""
    return LocalLocation(os.path.abspath(start + rest))


def _locate_url(url: str, options: dict[str, Any], op: str) -> RemoteLocation:
    kind = _BY_SCHEME.get(url.partition("://")[0], RemoteLocation)
    # A signature may end in a slash.
    location = kind(url if kind is HttpLocation and "?" in url else url.rstrip("/"), options)
    # A parser would take the start of such a password for a port, and quote it.
    if re.search(r"://[^/?:@\[]+:(?!\d+[/?]|:)[^@]*[/?#][^@]*@", url):
        raise InvalidArgumentError(
            f"{op}: the password of {location} holds /, ? or #; give it in storage_options"
        )
    inner = re.search(r"::(sftp|ssh)://", url)
    if options.get("target_protocol") in ("sftp", "ssh"):
        raise InvalidArgumentError(
            f"{op}: through target_protocol, fsspec trusts any SSH host; give an sftp:// URL"
        )
    if inner and "host_key_policy" not in options.get(inner[1], {}):
        raise InvalidArgumentError(
            f"{op}: in a chain such as {location}, fsspec trusts any host; give the {inner[1]} URL "
            f'alone or, to trust it, the option {inner[1]}={{"host_key_policy": "auto_add"}}'
        )
    return location


def locate_given(paths: Any, storage_options: Mapping[str, Any] | None) -> tuple[Location, ...]:
    """Locate a path or each of a list, and leave a pattern as it is."""
    given = paths if isinstance(paths, list | tuple) else [paths]
    return tuple(locate(each, storage_options) for each in given)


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
