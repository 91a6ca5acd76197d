"""Files on a web server, which has no folders and may ignore a request for a range."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from outcore.base.errors import UnsupportedError
from outcore.storage.files.location import ZARR_METADATA_NAMES, Stat
from outcore.storage.files.remote import RemoteLocation, describe_fault

_NO_WRITING = "cannot be written, as HTTP is for reading; save to a disk or an object store"


class HttpLocation(RemoteLocation):
    """A URL that starts with http or https. It counts as a folder if it holds Zarr's metadata."""

    def _list_backend_options(self) -> dict[str, Any]:
        client = self.options.get("client_kwargs", {})
        # A server that compresses a reply ignores its range.
        headers = {"Accept-Encoding": "identity", **client.get("headers", {})}
        checks = {"headers": headers, "raise_for_status": _check_range}
        return super()._list_backend_options() | {"client_kwargs": client | checks}

    def _read_info(self) -> Mapping[str, Any]:
        def read(fs: Any, path: str) -> Mapping[str, Any]:
            try:
                return fs.info(path)
            except FileNotFoundError as error:
                # fsspec calls a file missing whatever went wrong with the request for its size.
                raise describe_fault(error.__cause__) if error.__cause__ else error from None

        return self.request(read)

    def _find_kind(self) -> str | None:
        try:
            is_page = self._read_info().get("mimetype") == "text/html"
        except FileNotFoundError:
            return "directory" if self._holds_zarr() else None
        except PermissionError:  # Many servers refuse a folder's own URL, and serve its files.
            if self._holds_zarr():
                return "directory"
            raise
        return "directory" if is_page and self._holds_zarr() else "file"

    def _holds_zarr(self) -> bool:
        return "?" not in self.path and any((self / n).is_file() for n in ZARR_METADATA_NAMES)

    def is_file(self) -> bool:
        try:
            return bool(self._read_info())
        except FileNotFoundError:
            return False

    def is_empty_folder(self) -> bool:
        return False

    def files(self) -> dict[str, Stat]:
        return {}  # A page of links gives neither sizes nor versions.

    def make_folder(self) -> None:
        raise UnsupportedError(f"{self} {_NO_WRITING}")

    def put(self, name: str, parts: Iterable[Any], size: int = 0) -> None:
        raise UnsupportedError(f"{self / name} {_NO_WRITING}")


async def _check_range(response: Any) -> None:
    """Refuse a reply that is not the requested range, before its body is downloaded.

    A server may ignore `Range` and send the whole file, which fsspec would take for the range.
    """
    asked = re.fullmatch(r"bytes=(\d*)-(\d*)", response.request_info.headers.get("Range", ""))
    if not asked or not response.ok:
        return
    sent = re.match(r"bytes (\d+)-(\d+)/(\d+)?", response.headers.get("Content-Range", ""))
    if sent:
        start, stop, size = int(sent[1]), int(sent[2]) + 1, int(sent[3] or sys.maxsize)
    else:
        start, stop = 0, (size := response.content_length or sys.maxsize)
    first, last = asked.groups()
    part = slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
    wanted = range(size)[part]
    # A reply that starts rightly but is short is left to the check of its length.
    if response.content_length != 0 and (start != wanted.start or stop > wanted.stop):
        response.close()
        raise UnsupportedError(
            f"the server of {HttpLocation(str(response.url))} ignores requests for a range of "
            "bytes, so the file cannot be read in parts; download it, or use a server that "
            "honours the Range header"
        )
