"""Files on a web server, which has no folders and may ignore a request for a range."""

from __future__ import annotations

import asyncio
import re
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from typing import Any, Self

from outcore.base.errors import JobStoppedError, OutcoreError, UnsupportedError
from outcore.storage.files.location import ZARR_METADATA_NAMES, Stat
from outcore.storage.files.remote import RemoteLocation, describe_fault

_NO_WRITING = "cannot be written, as HTTP is for reading; save to a disk or an object store"
_LONGEST_WAIT = 120  # A server that asks for more seconds than this stops the job.


class HttpLocation(RemoteLocation):
    """A URL that starts with http or https. It counts as a folder if it holds Zarr's metadata.

    A query, such as a signature, goes with every URL that is derived from this one.
    """

    needs = "aiohttp", "http"

    def __truediv__(self, name: str) -> Self:
        return self._move_to(f"{self._address}/{name}")

    @property
    def parent(self) -> Self:
        return self._move_to(self._address.rpartition("/")[0])

    def with_suffix(self, suffix: str) -> Self:
        return self._move_to(self._address + suffix)

    @property
    def _address(self) -> str:
        return self.path.partition("?")[0].rstrip("/")

    def _move_to(self, address: str) -> Self:
        return replace(self, path=address + "".join(self.path.partition("?")[1:]))

    def _list_backend_options(self) -> dict[str, Any]:
        client = self.options.get("client_kwargs", {})
        # A server that compresses a reply ignores its range.
        headers = {"Accept-Encoding": "identity", **client.get("headers", {})}
        checks = {"headers": headers, "raise_for_status": _check_reply}
        return super()._list_backend_options() | {"client_kwargs": client | checks}

    def _read_info(self) -> Mapping[str, Any]:
        def read(fs: Any, path: str) -> Mapping[str, Any]:
            try:
                return fs.info(path)
            except FileNotFoundError as error:
                if isinstance(error.__cause__, OutcoreError):
                    raise error.__cause__ from None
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
        return any((self / n).is_file() for n in ZARR_METADATA_NAMES)

    def is_file(self) -> bool:
        try:
            return bool(self._read_info())
        except FileNotFoundError:
            return False

    def is_empty_folder(self) -> bool:
        return False

    def files(self) -> dict[str, Stat]:
        return {}  # A page of links gives neither sizes nor versions.

    def children(self) -> list[str]:
        with suppress(PermissionError):  # Many servers refuse to list a folder.
            return [] if "?" in self.path else super().children()
        return []

    def make_folder(self) -> None:
        raise UnsupportedError(f"{self} {_NO_WRITING}")

    def put(self, name: str, parts: Iterable[Any], size: int = 0) -> None:
        raise UnsupportedError(f"{self / name} {_NO_WRITING}")


async def _check_reply(response: Any) -> None:
    """aiohttp calls this with each reply. It is the only place where its headers can be seen."""
    _check_range(response)
    if response.status in (429, 503) and (seconds := _read_retry_after(response.headers)) > 0:
        await response.read()  # This frees the connection.
        if seconds > _LONGEST_WAIT:
            raise JobStoppedError(
                f"the server of {HttpLocation(str(response.url))} asks for a pause of "
                f"{seconds:.0f} seconds (HTTP {response.status}); try again after that"
            )
        await asyncio.sleep(seconds)


def _read_retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that the server asks to wait. It gives a number or a date."""
    text = headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return 0


def _check_range(response: Any) -> None:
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
